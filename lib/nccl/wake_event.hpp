#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "core/clock.hpp"

namespace convene::nccl {

/// Notifies one thread of a change. It costs no system call while that thread is awake.
class wake_event {
 public:
  void notify() {
    if (notified_.exchange(true)) return;
    const std::lock_guard lock(mutex_);
    changed_.notify_one();
  }

  /// Returns whether there has been a `notify` since the last `take`, and clears it.
  bool take() noexcept { return notified_.load() && notified_.exchange(false); }

  /// Blocks until `take` would be true, or until `deadline`.
  void wait(core::time_point deadline = core::never) {
    std::unique_lock lock(mutex_);
    changed_.wait_until(lock, deadline, [this] { return notified_.load(); });
  }

 private:
  std::atomic<bool> notified_{false};
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace convene::nccl
