#pragma once

#include "async/progress_loop.hpp"
#include "sync/lock.hpp"

namespace convene::sync {

/// The progress loop of one mutex or barrier. It runs a `task` for each call, one at a time, so
/// the tasks can be written as if there were one thread.
///
/// There are two locks. The *loop lock* is the poller's, which excludes other threads while a task
/// runs. `lock` is the one that tasks await, and it can stay held while they are suspended.
class monitor : public async::progress_loop {
 public:
  /// From any thread: starts a call's timeout and connects `slot`. Later calls with the same
  /// `limits` do nothing, so that one timeout covers all the waits for a predicate.
  void begin(detail::wait_limits& limits, asio::cancellation_slot slot);

  fifo_lock lock;

 protected:
  /// `cancellable_by` are the types of cancellation that its calls honour.
  monitor(const asio::any_io_executor& executor, asio::cancellation_type cancellable_by)
      : progress_loop(executor), cancellable_by_(cancellable_by) {}

  /// From any thread: takes ownership of `call`, and runs the task `make(waiter&)` for it. If there
  /// is no memory for that, it fails the call, and passes a notification on to `owed`, if that is
  /// set.
  template <class Make>
  void start_waiter(detail::sync_call& call, const asio::cancellation_slot& slot, Make make,
                    wait_queue* owed = nullptr) {
    if (stopped()) return call.destroy();
    try {
      begin(call.limits, slot);
    } catch (const std::bad_alloc&) {
      call.result = core::out_of_memory();
    }
    enter([this, &call, make, owed] {
      waiter* made = nullptr;
      try {
        if (!call.result) made = new waiter(*this, call, make);
      } catch (const std::bad_alloc&) {
        call.result = core::out_of_memory();
      }
      if (made != nullptr) return made->start();
      if (owed != nullptr) owed->notify(1);
      complete(call);
    });
  }

  // The rest run under the loop lock.

  /// Resumes the first queued waiter if the lock is free, and returns whether it did.
  bool hand_over();

  /// Awaiting the result suspends `w` until a later `poll`, so that the loop can do other work.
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
  bool yielded_last_ = false;  ///< The last `poll` resumed a waiter from `yielded_`.
};

}  // namespace convene::sync
