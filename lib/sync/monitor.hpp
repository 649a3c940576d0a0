#pragma once

#include "async/progress_loop.hpp"
#include "sync/lock.hpp"

namespace convene::sync {

/// A lock, and the calls on it and on its conditions: it runs their tasks, one at a time. Its loop
/// makes that safe across threads.
class monitor : public async::progress_loop {
 public:
  /// Starts the clock and connects `slot`, unless the call has begun before.
  void begin(detail::wait_limits& limits, asio::cancellation_slot slot);

  fifo_lock lock;

 protected:
  /// `cancellable_by` are the types of cancellation that its calls honour.
  monitor(const asio::any_io_executor& executor, asio::cancellation_type cancellable_by)
      : progress_loop(executor), cancellable_by_(cancellable_by) {}

  /// From any thread: takes ownership of `call`, and runs the task `make(waiter&)` for it.
  template <class Make>
  void start_waiter(detail::sync_call& call, const asio::cancellation_slot& slot, Make make) {
    if (stopped()) return call.destroy();
    try {
      begin(call.limits, slot);
    } catch (const std::bad_alloc&) {
      call.result = core::out_of_memory();
    }
    enter([this, &call, make] {
      waiter* made = nullptr;
      try {
        if (!call.result) made = new waiter(*this, call, make);
      } catch (const std::bad_alloc&) {
        call.result = core::out_of_memory();
      }
      made != nullptr ? made->start() : complete(call);
    });
  }

  // The rest run under the loop's lock.

  /// Resumes the first queued waiter if the lock is free, and returns whether it did.
  bool hand_over();

  /// Suspends `w` for a moment, so that the loop can do other work.
  auto yield(waiter& w) noexcept {
    w.state = waiter::suspension::none;
    yielded_.push_back(w);
    return std::suspend_always();
  }

 private:
  bool poll() override;
  void fail(const error& cause) noexcept override;

  const asio::cancellation_type cancellable_by_;
  core::list<waiter, in_queue> yielded_;
  bool yielded_last_ = false;
};

}  // namespace convene::sync
