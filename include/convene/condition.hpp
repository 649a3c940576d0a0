#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include <convene/detail/predicate_wait.hpp>
#include <convene/mutex.hpp>

namespace convene {

/// A condition variable for coroutines, like asyncio's. Copies are the same condition, and any
/// thread may use them.
class condition {
 public:
  using executor_type = asio::any_io_executor;

  /// With a lock of its own.
  explicit condition(const executor_type& executor) : condition(mutex(executor)) {}

  /// With a lock that other conditions may share.
  explicit condition(const mutex& lock);

  // A move copies, so that no handle is ever empty.
  condition(const condition&) = default;
  condition& operator=(const condition&) = default;

  executor_type get_executor() const noexcept { return mutex_.get_executor(); }

  /// As `mutex::locked` and `mutex::lock`.
  bool locked() const noexcept { return mutex_.locked(); }
  template <detail::completion_token<mutex::guard> Token = asio::deferred_t>
  auto lock(const options& opts = {}, Token&& token = {}) const {
    return mutex_.lock(opts, std::forward<Token>(token));
  }
  template <detail::completion_token<mutex::guard> Token>
  auto lock(Token&& token) const {
    return mutex_.lock(std::forward<Token>(token));
  }

  /// Releases `guard`'s lock and waits for a notification, in one step. As in asyncio, the one that
  /// wakes it may have been meant for a waiter that was cancelled, so test what you wait for.
  ///
  /// - **Completion** is `void(error)`, on the handler's executor and never inside this call. It
  ///   first takes the lock again, after an error too, however long that takes.
  /// - **The guard** may be moved meanwhile. Unlocking or destroying it cancels the wait. Dropping
  ///   the wait's `pending` before it is ready empties the guard.
  /// - **Errors**: `timed_out` after `opts.timeout`, which has no default, and `invalid_argument`
  ///   if the guard does not hold this condition's lock.
  /// - **Cancellation** of any type gives `cancelled`. Until the lock is taken, that or a timeout
  ///   wins over a notification, which then goes to the next waiter.
  template <detail::wait_token Token = asio::deferred_t>
  auto wait(const mutex::guard& guard, const options& opts = {}, Token&& token = {}) const {
    return asio::async_initiate<Token, void(error)>(detail::initiate_plain_wait(state_), token,
                                                    detail::wait_limits(opts), guard.held_,
                                                    detail::wait_step::first_wait);
  }
  template <detail::wait_token Token>
  auto wait(const mutex::guard& guard, Token&& token) const {
    return wait(guard, options(), std::forward<Token>(token));
  }

  /// Waits as above until `predicate()` is true; if it is already, the lock is never released. The
  /// predicate runs with the lock, on the handler's executor. The timeout covers all the waits.
  /// It must not block: a thread that releases the guard or drops the `pending` waits for it.
  ///
  /// - **Completion** is `void(error)` if the predicate returns a `bool`, and otherwise
  ///   `void(error, Value)` with what it returned, such as a pointer or an optional.
  /// - **Errors** also include what it throws: an `exception`'s error, or else `invalid_argument`.
  ///
  /// g++ 12 destroys a lambda twice if it is written inside a `co_await` expression: capture by
  /// reference there, or give it a name first.
  template <
      detail::wait_predicate Predicate,
      asio::completion_token_for<detail::predicate_signature<Predicate>> Token = asio::deferred_t>
  auto wait(const mutex::guard& guard, Predicate predicate, const options& opts = {},
            Token&& token = {}) const {
    return asio::async_initiate<Token, detail::predicate_signature<Predicate>>(
        detail::initiate_predicate_wait(state_), token, detail::wait_limits(opts), guard.held_,
        std::move(predicate));
  }
  template <detail::wait_predicate Predicate,
            asio::completion_token_for<detail::predicate_signature<Predicate>> Token>
  auto wait(const mutex::guard& guard, Predicate predicate, Token&& token) const {
    return wait(guard, std::move(predicate), options(), std::forward<Token>(token));
  }

  /// Wakes the `count` oldest waiters that are neither woken nor cancelled. It keeps the lock, and
  /// is not remembered if nobody waits. Throws `exception` (`invalid_argument`) unless someone
  /// holds the lock.
  void notify(std::size_t count = 1) const;
  void notify_all() const;

 private:
  mutex mutex_;
  std::shared_ptr<detail::condition_state> state_;
};

}  // namespace convene
