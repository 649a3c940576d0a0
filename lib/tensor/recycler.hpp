#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include <convene/tensor.hpp>

namespace convene::kernels {

/// Allocates host tensors, and keeps their memory for reuse when they are dropped. `free` would
/// return large blocks to the kernel, and faulting in fresh pages costs more than filling them. Any
/// thread may use it, and its tensors may outlive it. It must be owned by a `shared_ptr`.
class recycler : public std::enable_shared_from_this<recycler> {
 public:
  /// Smaller blocks are not recycled, since `malloc` reuses them just as well.
  static constexpr std::size_t worthwhile_bytes = std::size_t{64} << 10;
  static constexpr std::size_t max_spares = 32;

  recycler() { spares_.reserve(max_spares); }

  /// Returns a host tensor whose elements are not initialised.
  tensor take(dtype type, const shape& extents);

 private:
  tensor find_spare(std::size_t bytes);
  void recycle(tensor& block) noexcept;

  std::mutex mutex_;
  std::vector<tensor> spares_;  // The newest is last, and likeliest to be in the cache.
};

}  // namespace convene::kernels
