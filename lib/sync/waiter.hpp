#pragma once

#include <coroutine>
#include <optional>
#include <utility>

#include <convene/detail/sync_calls.hpp>

#include "async/operation.hpp"

namespace convene::sync {

/// The body of one call: a lazy coroutine that returns the call's error. Its `waiter` resumes it.
class [[nodiscard]] task {
 public:
  struct promise_type {
    task get_return_object() noexcept { return task(*this); }
    static std::suspend_always initial_suspend() noexcept { return {}; }
    static std::suspend_always final_suspend() noexcept { return {}; }
    void return_value(error e) noexcept { outcome.emplace(std::move(e)); }
    void unhandled_exception() { return_value(core::to_error(std::current_exception())); }

    std::optional<error> outcome;
  };

  task(const task&) = delete;
  task(task&& other) noexcept : frame_(std::exchange(other.frame_, nullptr)) {}
  ~task() {
    if (frame_) frame_.destroy();
  }

  /// Runs the coroutine until it next suspends, and returns whether it has ended.
  bool resume() const {
    frame_.resume();
    return frame_.done();
  }
  const error& outcome() const noexcept { return *frame_.promise().outcome; }

 private:
  explicit task(promise_type& promise) noexcept : frame_(handle::from_promise(promise)) {}

  using handle = std::coroutine_handle<promise_type>;
  handle frame_;
};

struct in_queue;
class monitor;
class wait_queue;

/// The operation behind one call on a mutex, a condition or a barrier. It owns the call's task, and
/// runs under its monitor's loop lock. While suspended it is in one queue, by the hook `in_queue`:
/// a `fifo_lock`'s, a `wait_queue`'s, or the monitor's list of tasks that have yielded.
class waiter final : public async::operation, public core::hook<in_queue> {
 public:
  /// What the task is waiting for, which decides what `fail` does.
  enum class suspension {
    none,        ///< It is running or has yielded, and will test `failure` itself.
    lock,        ///< In `acquire`. A failure resumes it at once, without the lock.
    condition,   ///< In a `wait_queue`. A failure moves it to the lock's queue.
    lock_again,  ///< Retaking the lock. It resumes only with the lock, even after a failure.
  };

  /// `make(*this)` returns the task.
  template <class Make>
  waiter(monitor& owner, detail::sync_call& call, Make& make)
      : operation(call.limits.timeout, std::move(call.limits.cancellation)),
        owner_(owner),
        call_(call),
        body_(make(*this)) {}

  // The waiter deletes itself when its task ends, which may be during any of these.
  void start();
  void resume();
  void fail(const error& cause);
  void cancel(async::cancel_reason reason) override;

  suspension state = suspension::none;
  wait_queue* notified_by = nullptr;  ///< Set from a notification until it has the lock again.
  error failure;                      ///< The first cause of failure, such as a timeout.

 private:
  void end() noexcept;

  monitor& owner_;
  detail::sync_call& call_;
  task body_;
};

}  // namespace convene::sync
