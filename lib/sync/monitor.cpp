#include "sync/monitor.hpp"

#include <algorithm>

namespace convene {

error detail::thrown_in(std::string_view operation, const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const exception& e) {
    return e.error();
  } catch (const std::bad_alloc&) {
    return core::within(operation, core::to_error(thrown));
  } catch (const std::exception& e) {
    return core::failure(errc::invalid_argument, "{} threw: {}", operation, e.what());
  } catch (...) {
    return core::failure(errc::invalid_argument, "{} threw", operation);
  }
}

namespace sync {

void monitor::begin(detail::patience& limits, asio::cancellation_slot slot) {
  if (std::exchange(limits.begun, true)) return;
  limits.timeout = std::max(limits.timeout, std::chrono::nanoseconds(0));
  limits.deadline =
      limits.timeout == forever ? core::never : core::after(core::clock::now(), limits.timeout);
  if (!slot.is_connected()) return;
  limits.ticket = std::make_shared<detail::sync_ticket>();
  slot.assign([weak = weak_from_this(), ticket = limits.ticket](asio::cancellation_type type) {
    const auto self = std::static_pointer_cast<monitor>(weak.lock());
    if (!self || (type & self->cancellable_by_) == asio::cancellation_type::none) return;
    if (detail::is_abandoning() && ticket->on_abandon) ticket->on_abandon();
    const auto work = [m = self.get(), ticket] {
      ticket->cancelled = true;
      if (ticket->target != nullptr) m->interrupt(*ticket->target, error(errc::cancelled));
      m->settle();
    };
    detail::is_abandoning() ? self->submit_and_wait(std::ref(work)) : self->submit(work);
  });
}

void monitor::begin(detail::sync_call& call, asio::cancellation_slot slot) noexcept try {
  begin(call.limits, slot);
} catch (const std::bad_alloc&) {
  call.result = core::out_of_memory();
}

void monitor::admit(caller& c) {
  const detail::patience& limits = c.call.limits;
  callers_.push_back(c);
  if (limits.deadline != core::never) deadlines_.insert(deadlines_.end(), c);
  if (limits.ticket) limits.ticket->target = &c;
  if (limits.ticket && limits.ticket->cancelled) c.interruption = error(errc::cancelled);
  resume(c);
}

void monitor::resume(caller& c) {
  if (!c.body.resume()) return;
  c.call.result = c.body.outcome();
  end(c);
}

void monitor::end(caller& c) {
  detail::sync_call& call = c.call;
  if (call.limits.ticket) call.limits.ticket->target = nullptr;
  delete &c;
  complete(call);
}

void monitor::interrupt(caller& c, const error& cause) {
  if (c.interruption) return;
  c.interruption = cause;
  if (c.state == caller::waiting_for::lock) {
    core::unlink<in_line>(c);
    resume(c);
  } else if (c.state == caller::waiting_for::condition) {
    core::unlink<in_line>(c);
    lock.enqueue(c, caller::waiting_for::lock_again);
  } else if (c.notified_by != nullptr) {
    std::exchange(c.notified_by, nullptr)->notify(1);
  }
}

bool monitor::hand_over() {
  caller* next = lock.hand_over();
  if (next != nullptr) resume(*next);
  return next != nullptr;
}

/// Those who have yielded alternate with those in line, so that neither starves.
bool monitor::poll() {
  if ((std::exchange(yielded_last_, false) || yielded_.empty()) && hand_over()) return true;
  if (yielded_.empty()) return false;
  caller& next = yielded_.front();
  yielded_.pop_front();
  yielded_last_ = true;
  resume(next);
  return true;
}

void monitor::tick(core::time_point now) {
  // A turn's worth; the next turn takes more.
  for (int count = 0; count < 128 && next_deadline() <= now; ++count) {
    caller& late = *deadlines_.begin();
    deadlines_.erase(deadlines_.begin());
    interrupt(late, core::failure(errc::timed_out, "timed out after {}",
                                  core::name_duration(late.call.limits.timeout)));
  }
}

core::time_point monitor::next_deadline() const {
  return deadlines_.empty() ? core::never : deadlines_.begin()->call.limits.deadline;
}

/// It cannot tell whose timeout or cancellation has been lost, so it interrupts them all.
void monitor::fail(const error& cause) noexcept {
  for (auto it = callers_.begin(); it != callers_.end();) interrupt(*it++, cause);
}

void monitor::stop() {
  while (!callers_.empty()) end(callers_.front());
}

}  // namespace sync
}  // namespace convene
