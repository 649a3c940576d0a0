#pragma once

#include <coroutine>
#include <functional>
#include <optional>
#include <utility>

#include <convene/detail/sync_calls.hpp>

#include "core/failure.hpp"
#include "core/list.hpp"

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
struct in_monitor;
class wait_queue;

/// A call that has not ended. Whatever it waits for keeps it by the hook `in_queue`.
struct waiter final : core::hook<in_queue>, core::hook<in_monitor>, core::sorted_hook {
  enum class waiting_for {
    resumption,  ///< It has yielded, and will see a cancellation when it resumes.
    lock,        ///< A cancellation ends this wait.
    condition,   ///< A cancellation sends it to take the lock again.
    lock_again,  ///< Nothing ends this wait.
  };

  /// `make(*this)` returns the task.
  template <class Make>
  waiter(detail::sync_call& user, Make&& make) : call(user), body(make(*this)) {}

  friend bool operator<(const waiter& a, const waiter& b) noexcept {
    return a.call.limits.deadline < b.call.limits.deadline;
  }

  detail::sync_call& call;
  waiting_for state = waiting_for::resumption;
  wait_queue* notified_by = nullptr;  ///< Until it has the lock again.
  error cancellation;                 ///< The first cancellation or timeout.
  task body;
};

}  // namespace convene::sync

struct convene::detail::sync_cancel_state {
  std::function<void()> on_drop;  ///< Runs on the thread that drops a `pending`, if it is set.

  // Guarded by the monitor.
  sync::waiter* target = nullptr;
  bool cancelled = false;
};
