#include <convene/batch.hpp>

#include "core/failure.hpp"

namespace convene {

batch& batch::add(const_tensor_view data, int peer, bool is_send) {
  if (size_ == max_size)
    core::raise(errc::limit_exceeded, "a batch holds at most {} sends and receives", max_size);
  entries_[size_++] = {
      const_cast<void*>(data.data()), data.size(), peer, data.device(), data.dtype(), is_send};
  return *this;
}

}  // namespace convene
