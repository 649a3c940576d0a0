#include <convene/communicator.hpp>

#include "comm/membership.hpp"
#include "core/failure.hpp"

namespace convene {

int communicator::rank() const noexcept { return group_ ? group_->session->ranks->rank() : -1; }

int communicator::size() const noexcept { return group_ ? group_->session->ranks->size() : 0; }

communicator::executor_type communicator::get_executor() const noexcept {
  return group_ ? group_->engine->executor() : executor_type();
}

communicator communicator::lane(std::uint64_t id) const {
  if (!group_) throw_empty("lane");
  return detail::membership::make_handle(group_->engine,
                                         group_->engine->open_lane(group_->session, id));
}

void communicator::abort() const {
  if (group_) group_->engine->abort(group_->session);
}

void communicator::throw_empty(std::string_view operation) {
  core::raise(errc::invalid_argument, "{}: the communicator is empty", operation);
}

const asio::any_io_executor& detail::executor_of(const membership& group) noexcept {
  return group.engine->executor();
}

void detail::start(membership& group, operation& op, const asio::cancellation_slot& slot) {
  group.engine->start(group.session, op, slot);
}

}  // namespace convene
