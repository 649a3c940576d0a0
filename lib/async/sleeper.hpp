#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <utility>

#include <asio/any_io_executor.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/steady_timer.hpp>

#include "core/clock.hpp"

namespace convene::async {

class poller;

/// Owns the waits in Asio's reactor that end a poller's sleep: on one timer, and on the watched
/// descriptors. The poller's lock guards it, and each outstanding wait keeps the poller alive.
class sleeper {
  struct watched {
    asio::posix::stream_descriptor descriptor;
    bool waiting = false;
  };

 public:
  /// Says which wait has completed or been cancelled. Neither field is set for a waker's call.
  struct wakeup {
    watched* source = nullptr;
    bool is_timer = false;
  };

  /// Each Asio handler calls `on_wakeup`, outside the lock. The poller must then pass the `wakeup`
  /// to `acknowledge`, under the lock.
  sleeper(poller& owner, const asio::any_io_executor& executor,
          std::function<void(wakeup)> on_wakeup)
      : owner_(owner), on_wakeup_(std::move(on_wakeup)), timer_(executor) {}
  ~sleeper() { unwatch_all(); }

  /// Ends a sleep when `fd` becomes readable. The caller must keep `fd` open until `unwatch_all`.
  void watch(int fd);
  void unwatch_all() noexcept;

  /// Returns a function that ends a sleep. Any thread may call it while the executor's context
  /// exists, even after the poller has gone.
  std::function<void()> make_waker();

  /// Starts a wait on each watched descriptor that has none.
  void wait_for_descriptors();

  /// Makes sure of a wakeup by `deadline`. Even a wait for `never` keeps `run()` from returning.
  void set_timer(core::time_point deadline);

  /// Records that a wait is no longer outstanding.
  void acknowledge(wakeup ended) noexcept;

  /// Cancels every wait, so that the executor is left with no work.
  void cancel_waits() {
    if (std::exchange(timer_set_, false)) timer_->cancel();
    for (watched& w : watched_) {
      if (w.waiting && w.descriptor.is_open()) w.descriptor.cancel();
    }
  }

  /// Destroys the I/O objects, which must not outlive the executor's context. No wait may follow.
  void shut_down() noexcept;

 private:
  std::shared_ptr<sleeper> share();

  poller& owner_;
  const std::function<void(wakeup)> on_wakeup_;
  std::optional<asio::steady_timer> timer_;
  std::list<watched> watched_;  // Entries stay until `shut_down`, since handlers refer to them.
  unsigned timer_waits_ = 0;    // Waits whose handlers have not run, including cancelled ones.
  bool timer_set_ = false;
};

}  // namespace convene::async
