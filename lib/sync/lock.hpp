#pragma once

// The lock and the condition, as tasks await them. A monitor guards them and resumes their waiters;
// `mutex`, `condition` and the barriers are all made of these.

#include <atomic>
#include <coroutine>
#include <cstddef>
#include <limits>

#include "sync/waiter.hpp"

namespace convene::sync {

/// A FIFO lock: while any waiter is queued, a newcomer does not take it even if it is free.
class fifo_lock {
  struct awaiter {
    bool await_ready() const noexcept {
      who.state = reason;
      if (reason == waiter::suspension::lock && who.failure) return true;
      if (lock.held() || !lock.queue_.empty()) return false;
      lock.take(who);
      return true;
    }
    void await_suspend(std::coroutine_handle<> /*self*/) const noexcept {
      lock.enqueue(who, reason);
    }
    bool await_resume() const noexcept { return who.state == waiter::suspension::none; }

    fifo_lock& lock;
    waiter& who;
    waiter::suspension reason;
  };

 public:
  /// Any thread may ask.
  bool held() const noexcept { return held_.load(std::memory_order_acquire); }

  /// Waits for the lock, unless `w` is cancelled first. The result is whether `w` has the lock.
  awaiter acquire(waiter& w) noexcept { return {*this, w, waiter::suspension::lock}; }

  /// Waits for the lock even if `w` is cancelled.
  awaiter reacquire(waiter& w) noexcept { return {*this, w, waiter::suspension::lock_again}; }

  void release() noexcept { held_.store(false, std::memory_order_release); }

  void enqueue(waiter& w, waiter::suspension reason) noexcept {
    w.state = reason;
    queue_.push_back(w);
  }

  /// Gives the lock to the first waiter in the queue, if it is free, and returns that waiter.
  waiter* hand_over() noexcept {
    if (held() || queue_.empty()) return nullptr;
    waiter& next = queue_.front();
    queue_.pop_front();
    next.notified_by = nullptr;
    take(next);
    return &next;
  }

 private:
  void take(waiter& w) noexcept {
    w.state = waiter::suspension::none;
    held_.store(true, std::memory_order_release);
  }

  std::atomic<bool> held_{false};
  core::list<waiter, in_queue> queue_;
};

/// The waiters of one condition.
class wait_queue {
  struct awaiter : std::suspend_always {
    void await_suspend(std::coroutine_handle<> /*self*/) const noexcept {
      who.state = waiter::suspension::condition;
      queue.waiters_.push_back(who);
      queue.lock_.release();
    }

    wait_queue& queue;
    waiter& who;
  };

 public:
  explicit wait_queue(fifo_lock& lock) noexcept : lock_(lock) {}

  /// Releases the lock, and has it again afterwards, whether `w` was notified or cancelled.
  awaiter wait(waiter& w) noexcept { return {{}, *this, w}; }

  /// Queues them for the lock. The monitor resumes each when it hands the lock over.
  void notify(std::size_t count) noexcept {
    for (; count > 0 && !waiters_.empty(); --count) {
      waiter& oldest = waiters_.front();
      waiters_.pop_front();
      oldest.notified_by = this;
      lock_.enqueue(oldest, waiter::suspension::lock_again);
    }
  }
  void notify_all() noexcept { notify(std::numeric_limits<std::size_t>::max()); }

 private:
  fifo_lock& lock_;
  core::list<waiter, in_queue> waiters_;
};

}  // namespace convene::sync
