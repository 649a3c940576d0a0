#pragma once

#include <memory>

#include <asio/any_io_executor.hpp>
#include <asio/awaitable.hpp>
#include <asio/cancellation_signal.hpp>
#include <asio/steady_timer.hpp>

#include <convene/error.hpp>

#include "core/clock.hpp"

namespace convene::core {

/// Coroutines that end together, on one strand. The first to throw ends the scope with its error.
/// After a `spawn`, `join` must be awaited before the scope, or anything its tasks use, goes away.
class scope {
 public:
  explicit scope(const asio::any_io_executor& strand);

  const asio::any_io_executor& executor() const noexcept;
  bool ended() const noexcept;

  void spawn(asio::awaitable<void> task);

  /// Cancels the tasks. The first outcome stands.
  void end(error outcome = {});

  /// Waits until the scope has ended and its tasks have unwound, and returns the outcome.
  /// Cancelling it ends the scope with `cancelled`.
  asio::awaitable<error> join();

 private:
  struct state;
  std::shared_ptr<state> state_;
};

asio::awaitable<void> sleep_for(std::chrono::nanoseconds delay);

/// Runs both until one ends, and cancels the other.
asio::awaitable<void> first_of(asio::awaitable<void> one, asio::awaitable<void> other);

/// Pauses between tries, which grow from 1 ms to 100 ms.
class backoff {
 public:
  asio::awaitable<void> wait();

 private:
  std::chrono::milliseconds delay_{1};
};

/// Lets coroutines of one strand wait until `notify` is called.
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
