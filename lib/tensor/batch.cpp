#include <convene/batch.hpp>

#include "core/failure.hpp"

namespace convene {

batch& batch::add(const const_strided_view& data, int peer, bool is_send) {
  if (size_ == max_size)
    core::raise(errc::limit_exceeded, "a batch holds at most {} sends and receives", max_size);
  using owner = std::shared_ptr<const void>;
  if (const owner& added = detail::view_access::owner_of(data))
    owners_ = std::make_shared<std::pair<owner, owner>>(added, owners_);
  entries_[size_++] = {
      const_cast<void*>(data.data()),      data.size(), peer, data.device(), data.dtype(), is_send,
      detail::view_access::layout_of(data)};
  return *this;
}

}  // namespace convene
