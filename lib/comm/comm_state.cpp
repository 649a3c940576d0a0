#include "comm/comm_state.hpp"

#include "comm/comm_op.hpp"
#include "comm/device_group.hpp"
#include "comm/identity.hpp"
#include "core/failure.hpp"

namespace convene::comm {

error has_left(int rank) {
  return error(errc::closed, fmt::format("rank {} has left", rank), {rank});
}

comm_state::comm_state(std::shared_ptr<const mesh::group> members, cpu::group_facts known,
                       std::uint64_t identity, std::uint64_t generation) noexcept
    : ranks(std::move(members)), facts(std::move(known)), id(identity), epoch(generation) {}

comm_state::comm_state(std::shared_ptr<comm_state> of) noexcept
    : ranks(of->ranks),
      facts(of->facts),
      parent(std::move(of)),
      id(parent->id),
      epoch(parent->epoch),
      depth_(parent->depth_ + 1) {}

comm_state::comm_state(std::shared_ptr<comm_state> of, std::uint64_t which)
    : ranks(of->ranks),
      facts(of->facts),
      parent(std::move(of)),
      number(which),
      id(id_of_lane(parent->id, which)),
      epoch(parent->epoch),
      depth_(parent->depth_ + 1) {
  if (depth_ > max_depth) {
    core::raise(errc::limit_exceeded, "lane: lanes may be nested only {} deep", max_depth);
  }
  const std::lock_guard lock(parent->mutex_);
  if (!parent->held_ids_.insert(number).second) {
    core::raise(errc::invalid_argument,
                "lane: rank {} still holds lane {}; drop or close it before opening it again",
                ranks->rank(), number);
  }
  holds_id_ = true;
}

comm_state::~comm_state() = default;

void comm_state::release_id() noexcept {
  if (!parent) return;
  // Under the lock, so that of two concurrent callers neither returns before the number is free.
  const std::lock_guard lock(parent->mutex_);
  if (std::exchange(holds_id_, false)) parent->held_ids_.erase(number);
}

}  // namespace convene::comm
