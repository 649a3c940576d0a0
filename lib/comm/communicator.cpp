#include <convene/communicator.hpp>

#include "comm/membership.hpp"
#include "core/failure.hpp"

namespace convene {

int communicator::rank() const noexcept { return group_ ? group_->engine->rank() : -1; }

int communicator::size() const noexcept { return group_ ? group_->engine->size() : 0; }

communicator::executor_type communicator::get_executor() const noexcept {
  return group_ ? group_->engine->executor() : executor_type();
}

void communicator::throw_empty(kind what) {
  core::raise(errc::invalid_argument, "{}: the communicator is empty", to_string(what));
}

const asio::any_io_executor& detail::executor_of(const membership& group) noexcept {
  return group.engine->executor();
}

void detail::start(membership& group, operation& op, const asio::cancellation_slot& slot) {
  group.engine->start(op, slot);
}

}  // namespace convene
