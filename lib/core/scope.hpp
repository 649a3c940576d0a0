#pragma once

#include <memory>

#include <asio/any_io_executor.hpp>
#include <asio/awaitable.hpp>
#include <asio/cancellation_signal.hpp>
#include <asio/steady_timer.hpp>

#include <convene/error.hpp>

#include "core/clock.hpp"

namespace convene::core {

/// A set of coroutines on one strand that are cancelled together. The first to throw ends the scope
/// with its error; one that returns does not end it. After a `spawn`, `join` must be awaited before
/// the scope, or anything that its tasks use, is destroyed.
class scope {
 public:
  explicit scope(const asio::any_io_executor& strand);

  const asio::any_io_executor& executor() const noexcept;
  bool ended() const noexcept;

  /// Starts `task` later, from the strand. Does nothing if the scope has ended.
  void spawn(asio::awaitable<void> task);

  /// Ends the scope with `outcome` and cancels its tasks. Does nothing if it has ended already.
  void end(error outcome = {});

  /// Waits until the scope has ended and its tasks have unwound, and returns the outcome.
  /// Cancelling the `join` ends the scope with `cancelled`, but still waits for the tasks.
  asio::awaitable<error> join();

 private:
  struct state;
  std::shared_ptr<state> state_;
};

asio::awaitable<void> sleep_for(std::chrono::nanoseconds delay);

/// Runs both coroutines until either ends, and cancels the other. Throws if the first to end threw.
asio::awaitable<void> first_of(asio::awaitable<void> one, asio::awaitable<void> other);

/// The pauses between retries. Each `wait` is twice as long as the last, from 1 ms up to 100 ms.
class backoff {
 public:
  asio::awaitable<void> wait();

 private:
  std::chrono::milliseconds delay_{1};
};

/// A condition variable for coroutines on one strand. `notify` wakes only those already waiting.
class notifier {
 public:
  explicit notifier(const asio::any_io_executor& strand) : timer_(strand, never) {}

  void notify() { timer_.cancel(); }

  /// Throws if the waiting coroutine is cancelled.
  asio::awaitable<void> wait();

 private:
  asio::steady_timer timer_;
};

}  // namespace convene::core
