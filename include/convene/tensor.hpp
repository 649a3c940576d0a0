#pragma once

#include <memory>
#include <utility>

#include <convene/tensor_view.hpp>

namespace convene {
namespace detail {

struct view_access;

}  // namespace detail

/// Contiguous elements with shared ownership: a copy refers to the same memory. It has the
/// accessors of `tensor_view`. An lvalue converts to a view; a temporary does not, since the view
/// could outlive the memory.
class tensor : public detail::tensor_base<void> {
 public:
  /// An empty tensor.
  tensor() noexcept = default;

  /// Allocates zeroed memory, aligned to 64 bytes. On the host it may throw `std::bad_alloc`.
  ///
  /// On a GPU it is allocated, zeroed and in the end freed in the order of `stream`, which must
  /// outlive it; null is the legacy default stream. It does not wait, except that a process's first
  /// use of a GPU starts CUDA. It throws `exception`: `unsupported` without CUDA's runtime or
  /// driver, `invalid_argument` for no such GPU, `cudaStreamPerThread` or a capturing stream,
  /// `limit_exceeded` without the memory.
  tensor(convene::dtype type, const convene::shape& extents, convene::device where = {},
         cuda_stream stream = nullptr);

  /// Wraps existing memory, which `owner` keeps alive.
  tensor(const tensor_view& view, std::shared_ptr<void> owner) noexcept
      : tensor_base(view.data(), view.dtype(), view.shape(), view.device()),
        owner_(std::move(owner)) {}

  tensor(const tensor&) = default;
  tensor& operator=(const tensor&) = default;

  /// Moving leaves `other` empty.
  tensor(tensor&& other) noexcept { swap(other); }
  tensor& operator=(tensor&& other) noexcept {
    tensor(std::move(other)).swap(*this);
    return *this;
  }
  ~tensor() = default;

  operator tensor_view() const& noexcept { return {data(), dtype(), shape(), device()}; }
  operator const_tensor_view() const& noexcept { return {data(), dtype(), shape(), device()}; }
  operator tensor_view() const&& = delete;
  operator const_tensor_view() const&& = delete;

 private:
  friend struct detail::view_access;

  void swap(tensor& other) noexcept {
    std::swap<tensor_base>(*this, other);
    owner_.swap(other.owner_);
  }

  std::shared_ptr<void> owner_;
};

/// The memory of a device tensor that has been freed is kept for the next. This gives what is kept
/// on `where` back to the driver, but for tensors whose streams have not been synchronised since.
/// It may block, and throws as a tensor's constructor does. On the host it does nothing.
void release_cached_memory(device where);

}  // namespace convene
