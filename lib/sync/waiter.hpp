#pragma once

#include <coroutine>
#include <optional>
#include <utility>

#include <convene/detail/sync_calls.hpp>

#include "async/operation.hpp"

namespace convene::sync {

/// What one call does, as a lazy coroutine that returns the call's error.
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

  /// Returns whether it has ended.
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

/// A call that has not ended. Whatever it waits for keeps it by the hook `in_queue`.
class waiter final : public async::operation, public core::hook<in_queue> {
 public:
  /// What it waits for.
  enum class suspension {
    none,        ///< It is running or has yielded, and will see a failure itself.
    lock,        ///< A failure ends this wait.
    condition,   ///< A failure sends it to take the lock again.
    lock_again,  ///< Nothing ends this wait.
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
  wait_queue* notified_by = nullptr;  ///< Until it has the lock again.
  error failure;                      ///< The first cancellation or timeout.

 private:
  void end() noexcept;

  monitor& owner_;
  detail::sync_call& call_;
  task body_;
};

}  // namespace convene::sync
