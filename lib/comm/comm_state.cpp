#include "comm/comm_state.hpp"

#include "comm/identity.hpp"
#include "comm/op_state.hpp"
#include "core/failure.hpp"

namespace convene::comm {

comm_state::comm_state(std::shared_ptr<comm_state> of, std::uint64_t which)
    : ranks(of->ranks),
      facts(of->facts),
      parent(std::move(of)),
      number(which),
      id(id_of_lane(parent->id, which)),
      depth_(parent->depth_ + 1) {
  if (depth_ > mesh::context::max_depth) {
    core::raise(errc::limit_exceeded, "lane: lanes may be nested only {} deep",
                mesh::context::max_depth);
  }
  const std::lock_guard lock(parent->mutex_);
  if (!parent->held_ids_.insert(number).second) {
    core::raise(errc::invalid_argument,
                "lane: rank {} still holds lane {}; drop or close it before opening it again",
                ranks->rank(), number);
  }
  holds_id_ = true;
}

void comm_state::release_id() noexcept {
  if (!parent) return;
  // Under the lock, so that of two concurrent callers neither returns before the number is free.
  const std::lock_guard lock(parent->mutex_);
  if (std::exchange(holds_id_, false)) parent->held_ids_.erase(number);
}

}  // namespace convene::comm
