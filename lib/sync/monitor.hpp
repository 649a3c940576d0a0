#pragma once

#include <string_view>

#include "core/poller.hpp"
#include "sync/lock.hpp"

namespace convene::sync {

/// A lock, and the calls on it and on its conditions: it runs their tasks, one at a time, and
/// handles their cancellations and timeouts. Its poller makes that safe across threads.
class monitor : public core::poller {
 public:
  /// Starts the clock and connects `slot`, unless the call has begun before.
  void begin(detail::wait_limits& limits, asio::cancellation_slot slot);

  /// Begins `call.limits` before a `start_waiter`. If there is no memory, the call fails.
  void begin(detail::sync_call& call, asio::cancellation_slot slot) noexcept;

  fifo_lock lock;

 protected:
  /// `cancellable_by` are the types of cancellation that its calls honour.
  monitor(const asio::any_io_executor& executor, asio::cancellation_type cancellable_by)
      : poller(executor), cancellable_by_(cancellable_by) {}

  // The rest run under the poller's lock.

  /// Takes ownership of `call`, and runs the task `make(waiter&)` up to its first wait.
  template <class Make>
  void start_waiter(detail::sync_call& call, Make make) {
    waiter* made = nullptr;
    try {
      if (!call.result) made = new waiter(call, make);
    } catch (const std::bad_alloc&) {
      call.result = core::out_of_memory();
    }
    made != nullptr ? admit(*made) : complete(call);
  }

  void cancel(waiter& w, const error& cause);

  /// Resumes the first queued waiter if the lock is free, and returns whether it did.
  bool hand_over();

  /// Suspends `w` for a moment, so that the loop can do other work.
  auto yield(waiter& w) noexcept {
    w.state = waiter::waiting_for::resumption;
    yielded_.push_back(w);
    return std::suspend_always();
  }

  /// Called after a cancellation slot's signal has been handled.
  virtual void settle() {}

 private:
  bool poll() override;
  void tick(core::time_point now) override;
  bool busy() const override { return !waiters_.empty(); }
  core::time_point next_deadline() const override;
  bool prepare_to_sleep() override { return true; }
  void wake() override {}
  void stop() override;
  void fail(const error& cause) noexcept override;

  void admit(waiter& w);
  void resume(waiter& w);
  void end(waiter& w);

  const asio::cancellation_type cancellable_by_;
  core::list<waiter, in_monitor> waiters_;
  core::list<waiter, in_queue> yielded_;
  core::sorted<waiter> deadlines_;
  bool yielded_last_ = false;
};

}  // namespace convene::sync
