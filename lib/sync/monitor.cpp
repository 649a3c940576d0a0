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

void monitor::begin(detail::wait_limits& limits, asio::cancellation_slot slot) {
  if (std::exchange(limits.begun, true)) return;
  limits.timeout = std::max(limits.timeout, std::chrono::nanoseconds(0));
  limits.deadline =
      limits.timeout == forever ? core::never : core::after(core::clock::now(), limits.timeout);
  if (!slot.is_connected()) return;
  limits.cancellation = std::make_shared<detail::sync_cancel_state>();
  slot.assign(
      [weak = weak_from_this(), cancellation = limits.cancellation](asio::cancellation_type type) {
        const auto self = std::static_pointer_cast<monitor>(weak.lock());
        if (!self || (type & self->cancellable_by_) == asio::cancellation_type::none) return;
        if (detail::is_dropping() && cancellation->on_drop) cancellation->on_drop();
        const auto work = [m = self.get(), cancellation] {
          cancellation->cancelled = true;
          if (cancellation->target != nullptr)
            m->cancel(*cancellation->target, error(errc::cancelled));
          m->settle();
        };
        detail::is_dropping() ? self->submit_and_wait(std::ref(work)) : self->submit(work);
      });
}

void monitor::begin(detail::sync_call& call, asio::cancellation_slot slot) noexcept try {
  begin(call.limits, slot);
} catch (const std::bad_alloc&) {
  call.result = core::out_of_memory();
}

void monitor::admit(waiter& w) {
  const detail::wait_limits& limits = w.call.limits;
  waiters_.push_back(w);
  if (limits.deadline != core::never) deadlines_.insert(deadlines_.end(), w);
  if (limits.cancellation) limits.cancellation->target = &w;
  if (limits.cancellation && limits.cancellation->cancelled)
    w.cancellation = error(errc::cancelled);
  resume(w);
}

void monitor::resume(waiter& w) {
  if (!w.body.resume()) return;
  w.call.result = w.body.outcome();
  end(w);
}

void monitor::end(waiter& w) {
  detail::sync_call& call = w.call;
  if (call.limits.cancellation) call.limits.cancellation->target = nullptr;
  delete &w;
  complete(call);
}

void monitor::cancel(waiter& w, const error& cause) {
  if (w.cancellation) return;
  w.cancellation = cause;
  if (w.state == waiter::waiting_for::lock) {
    core::unlink<in_queue>(w);
    resume(w);
  } else if (w.state == waiter::waiting_for::condition) {
    core::unlink<in_queue>(w);
    lock.enqueue(w, waiter::waiting_for::lock_again);
  } else if (w.notified_by != nullptr) {
    std::exchange(w.notified_by, nullptr)->notify(1);
  }
}

bool monitor::hand_over() {
  waiter* next = lock.hand_over();
  if (next != nullptr) resume(*next);
  return next != nullptr;
}

/// Waiters that have yielded alternate with those queued for the lock, so that neither starves.
bool monitor::poll() {
  if ((std::exchange(yielded_last_, false) || yielded_.empty()) && hand_over()) return true;
  if (yielded_.empty()) return false;
  waiter& next = yielded_.front();
  yielded_.pop_front();
  yielded_last_ = true;
  resume(next);
  return true;
}

void monitor::tick(core::time_point now) {
  // One time slice's worth; the next slice takes more.
  for (int count = 0; count < 128 && next_deadline() <= now; ++count) {
    waiter& late = *deadlines_.begin();
    deadlines_.erase(deadlines_.begin());
    cancel(late, core::failure(errc::timed_out, "timed out after {}",
                               core::name_duration(late.call.limits.timeout)));
  }
}

core::time_point monitor::next_deadline() const {
  return deadlines_.empty() ? core::never : deadlines_.begin()->call.limits.deadline;
}

/// The monitor cannot tell whose timeout or cancellation has been lost, so it fails every waiter.
void monitor::fail(const error& cause) noexcept {
  for (auto it = waiters_.begin(); it != waiters_.end();) cancel(*it++, cause);
}

void monitor::stop() {
  while (!waiters_.empty()) end(waiters_.front());
}

}  // namespace sync
}  // namespace convene
