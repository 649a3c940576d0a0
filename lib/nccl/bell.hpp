#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "core/clock.hpp"

namespace convene::nccl {

/// Tells one thread that something has changed. It costs no system call while that is awake.
class bell {
 public:
  void ring() {
    if (rung_.exchange(true)) return;
    const std::lock_guard lock(mutex_);
    heard_.notify_one();
  }

  /// Whether it has rung since this was last asked.
  bool take() noexcept { return rung_.load() && rung_.exchange(false); }

  /// Until `take` would be true, or `deadline`.
  void wait(core::time_point deadline = core::never) {
    std::unique_lock lock(mutex_);
    heard_.wait_until(lock, deadline, [this] { return rung_.load(); });
  }

 private:
  std::atomic<bool> rung_{false};
  std::mutex mutex_;
  std::condition_variable heard_;
};

}  // namespace convene::nccl
