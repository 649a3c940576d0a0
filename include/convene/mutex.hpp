#pragma once

#include <convene/detail/asio_guard.hpp>
// The rest come after it, since an old Asio lacks some of its headers.
#include <memory>
#include <utility>

#include <asio/any_io_executor.hpp>
#include <asio/async_result.hpp>
#include <asio/deferred.hpp>

#include <convene/detail/sync_calls.hpp>
#include <convene/options.hpp>

namespace convene {

/// A lock that coroutines take first in, first out, and may hold across a `co_await`. It has no
/// owner and is not reentrant. Copies are the same lock, and any thread may use them.
class mutex {
 public:
  using executor_type = asio::any_io_executor;

  /// Holds the lock until it is destroyed or `unlock` is called. It can be moved but not copied.
  class [[nodiscard]] guard {
   public:
    guard() noexcept = default;
    guard(guard&&) noexcept = default;
    guard& operator=(guard&& other) noexcept {
      guard(std::move(other)).held_.swap(held_);
      return *this;
    }
    ~guard() {
      if (held_) release();
    }

    /// False if it is empty, as after `unlock` or a move.
    explicit operator bool() const noexcept;

    /// The first waiter takes the lock when the executor next runs it. Throws `exception`
    /// (`invalid_argument`) if the guard is empty.
    void unlock();

   private:
    friend class condition;
    friend class detail::mutex_state;

    void release();

    std::shared_ptr<detail::lock_ownership> held_;
  };

  /// Its calls progress on `executor`, which any number of threads may run.
  explicit mutex(const executor_type& executor);

  // A move copies, so that no handle is ever empty.
  mutex(const mutex&) = default;
  mutex& operator=(const mutex&) = default;

  executor_type get_executor() const noexcept { return detail::executor_of(*state_); }

  /// Whether it is held. From a release until the next waiter runs, it is not.
  bool locked() const noexcept;

  /// Takes the lock: at once if it is free and nobody waits, and otherwise in turn.
  ///
  /// - **Completion** is `void(error, guard)`, on the handler's executor, never inside this call.
  /// - **Errors**: `timed_out` after `opts.timeout`. There is no default timeout.
  /// - **Cancellation** of any type gives `cancelled`, and the lock goes to the next waiter.
  template <detail::completion_token<guard> Token = asio::deferred_t>
  auto lock(const options& opts = {}, Token&& token = {}) const {
    return asio::async_initiate<Token, void(error, guard)>(
        detail::initiation<detail::mutex_state, detail::sync_call, guard>(state_), token,
        detail::wait_limits(opts));
  }
  template <detail::completion_token<guard> Token>
  auto lock(Token&& token) const {
    return lock(options(), std::forward<Token>(token));
  }

 private:
  friend class condition;

  std::shared_ptr<detail::mutex_state> state_;
};

}  // namespace convene
