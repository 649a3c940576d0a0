#pragma once

#include <vector>

#include "backend/device_backend.hpp"
#include "cuda/gpu.hpp"
#include "tensor/buffer_cursor.hpp"

namespace convene::nccl {

/// An operation whose strided buffers are replaced by contiguous device memory, which CUDA's 2-D
/// copies fill and empty. NCCL needs that, since the sizes of its calls must match at both ends.
class device_staging {
 public:
  /// Whether any buffer of an operation is strided.
  static bool is_needed(const backends::preparation& prepared) noexcept;

  device_staging(backend::operation original, backends::preparation how);

  /// How much memory `bind` needs.
  std::size_t bytes() const noexcept { return bytes_; }
  /// Points `op` and `prepared` at `memory`.
  void bind(void* memory);

  bool has_outputs() const noexcept;

  // These queue the copies on `stream`. They may block, so no kernel that waits for a peer may be
  // ahead of them. They throw `exception`.
  void pack(const cuda::gpu& gpu, cuda_stream stream) const;
  void unpack(const cuda::gpu& gpu, cuda_stream stream) const;

  backend::operation op;
  backends::preparation prepared;

 private:
  struct staged_buffer {
    kernels::buffer_cursor strided;
    std::size_t offset;  // In the memory.
    bool is_output;
  };

  template <class Replace>
  void replace_each(Replace replace);

  std::vector<staged_buffer> buffers_;
  std::byte* memory_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace convene::nccl
