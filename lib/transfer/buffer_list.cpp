#include <convene/detail/buffer_list.hpp>

namespace convene::detail {

void buffer_list::push_back(const const_strided_view& view, bool is_read_only) {
  const tensor_view first(const_cast<void*>(view.data()), view.dtype(), view.shape(),
                          view.device());
  tensors_.emplace_back(first, std::const_pointer_cast<void>(view_access::owner_of(view)));
  if (view.is_contiguous() && !is_read_only) return;
  try {
    forms_.resize(tensors_.size());
  } catch (...) {
    tensors_.pop_back();
    throw;
  }
  forms_.back() = {view_access::layout_of(view), is_read_only};
}

void buffer_list::pop_back() noexcept {
  tensors_.pop_back();
  while (forms_.size() > tensors_.size() ||
         (!forms_.empty() && forms_.back().layout == nullptr && !forms_.back().is_read_only)) {
    forms_.pop_back();
  }
}

}  // namespace convene::detail
