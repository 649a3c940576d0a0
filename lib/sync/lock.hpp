#pragma once

// The lock and the condition variable that a `task` awaits, like asyncio's `Lock` and `Condition`.
// `mutex`, `condition` and the barriers are all built on them.
//
// Neither class is thread-safe or resumes a task. They only move waiters between queues, under the
// loop lock of their `monitor`, and the monitor resumes a waiter when it gives it the `fifo_lock`.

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
      // A waiter that is already cancelled resumes without taking the lock.
      if (reason == waiter::suspension::lock && who.failure) return true;
      if (lock.held() || !lock.queue_.empty()) return false;
      lock.take(who);
      return true;
    }
    void await_suspend(std::coroutine_handle<> /*self*/) const noexcept {
      lock.enqueue(who, reason);
    }
    // The state is `none` only if `take` has given this waiter the lock.
    bool await_resume() const noexcept { return who.state == waiter::suspension::none; }

    fifo_lock& lock;
    waiter& who;
    waiter::suspension reason;
  };

 public:
  /// Unlike the other functions, this may be called from any thread.
  bool held() const noexcept { return held_.load(std::memory_order_acquire); }

  /// Waits for the lock. Yields false, without the lock, if `w` is cancelled or times out first.
  awaiter acquire(waiter& w) noexcept { return {*this, w, waiter::suspension::lock}; }

  /// Waits for the lock, even if `w` is cancelled or times out.
  awaiter reacquire(waiter& w) noexcept { return {*this, w, waiter::suspension::lock_again}; }

  /// Resumes nobody: the next waiter runs when the monitor calls `hand_over`.
  void release() noexcept { held_.store(false, std::memory_order_release); }

  void enqueue(waiter& w, waiter::suspension reason) noexcept {
    w.state = reason;
    queue_.push_back(w);
  }

  /// Gives a free lock to the first queued waiter, and returns it for the caller to resume.
  /// Returns null if the lock is held or the queue is empty.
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

/// A condition variable on a `fifo_lock`.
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

  /// Releases the lock and waits until `w` is notified, is cancelled or times out. In every case
  /// `w` holds the lock again when it resumes.
  awaiter wait(waiter& w) noexcept { return {{}, *this, w}; }

  /// Moves the `count` oldest waiters to the lock's queue. Each resumes when it gets the lock.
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
