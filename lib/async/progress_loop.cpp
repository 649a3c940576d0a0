#include "async/progress_loop.hpp"

#include "core/drop_scope.hpp"

namespace convene::async {
namespace {

void cancel_target(detail::cancel_state& state, cancel_reason reason) {
  state.cancelled = true;
  if (state.target != nullptr) state.target->cancel(reason);
}

void cancel_for_drop(progress_loop& loop, detail::cancel_state& state) {
  if (state.on_drop) state.on_drop();
  {
    const std::lock_guard lock(state.upcall_mutex);
    state.dropped = true;
  }
  loop.enter_and_wait([&state] {
    // The lock's holder may run this on another thread. Any cancellation that the operation passes
    // on must count as a drop there too.
    const core::drop_scope dropping(true);
    cancel_target(state, cancel_reason::dropped);
  });
}

}  // namespace

std::shared_ptr<detail::cancel_state> progress_loop::assign_to(asio::cancellation_slot& slot,
                                                               asio::cancellation_type types) {
  auto state = std::make_shared<detail::cancel_state>();
  slot.assign([weak = weak_from_this(), state, types](asio::cancellation_type type) {
    const auto self = std::static_pointer_cast<progress_loop>(weak.lock());
    if (!self || (type & types) == asio::cancellation_type::none) return;
    if (detail::is_dropping()) return cancel_for_drop(*self, *state);
    self->enter([state] { cancel_target(*state, cancel_reason::requested); });
  });
  return state;
}

void progress_loop::list_operations(std::vector<operation_record>& records, std::size_t most) {
  enter_and_wait([&] { operations.list(records, most, core::clock::now()); });
}

void progress_loop::tick(core::time_point now) {
  operations.schedule_new(now);
  if (operations.next_due() <= now) run_entry([&] { operations.expire(now); });
}

void progress_loop::stop() {
  while (!operations.empty()) operations.oldest().cancel(cancel_reason::stopped);
}

}  // namespace convene::async
