#include "sync/waiter.hpp"

#include "sync/monitor.hpp"

namespace convene::sync {

void waiter::start() {
  owner_.operations.add(*this, call_.limits.began);
  // The slot may have fired before this waiter existed, as between two waits for one predicate.
  try {
    if (cancellation && cancellation->cancelled) failure = error(errc::cancelled);
  } catch (const std::bad_alloc&) {
    failure = core::out_of_memory();  // Nothing else would resume a task that has never run.
  }
  resume();
}

void waiter::resume() {
  if (!body_.resume()) return;
  call_.result = body_.outcome();
  end();
}

void waiter::fail(const error& cause) {
  if (failure) return;
  failure = cause;
  if (state == suspension::lock) {
    core::unlink<in_queue>(*this);
    resume();
  } else if (state == suspension::condition) {
    core::unlink<in_queue>(*this);
    owner_.lock.enqueue(*this, suspension::lock_again);
  } else if (notified_by != nullptr) {
    // The failure wins over the notification, which goes to the next waiter so that it is not lost.
    std::exchange(notified_by, nullptr)->notify(1);
  }
}

void waiter::cancel(async::cancel_reason reason) {
  if (reason == async::cancel_reason::stopped) return end();
  fail(reason == async::cancel_reason::timed_out ? error(errc::timed_out, timeout_text())
                                                 : error(errc::cancelled));
}

void waiter::end() noexcept {
  owner_.complete(call_);
  delete this;
}

}  // namespace convene::sync
