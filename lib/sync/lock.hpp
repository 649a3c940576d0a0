#pragma once

// The lock and the condition, as routines await them. A monitor guards them and resumes their
// callers; `mutex`, `condition` and the barriers are all made of these.

#include <atomic>
#include <coroutine>
#include <cstddef>
#include <limits>

#include "sync/caller.hpp"

namespace convene::sync {

/// First in, first out: while anybody is in line, a newcomer does not take it even if it is free.
class fifo_lock {
  struct awaiter {
    bool await_ready() const noexcept {
      who.state = reason;
      if (reason == caller::waiting_for::lock && who.interruption) return true;
      if (lock.held() || !lock.line_.empty()) return false;
      lock.take(who);
      return true;
    }
    void await_suspend(std::coroutine_handle<> /*self*/) const noexcept {
      lock.enqueue(who, reason);
    }
    bool await_resume() const noexcept { return who.state != reason; }

    fifo_lock& lock;
    caller& who;
    caller::waiting_for reason;
  };

 public:
  /// Any thread may ask.
  bool held() const noexcept { return held_.load(std::memory_order_acquire); }

  /// Unless the caller is interrupted first. The result is whether it has the lock.
  awaiter acquire(caller& c) noexcept { return {*this, c, caller::waiting_for::lock}; }

  /// Whatever happens.
  awaiter reacquire(caller& c) noexcept { return {*this, c, caller::waiting_for::lock_again}; }

  void release() noexcept { held_.store(false, std::memory_order_release); }

  void enqueue(caller& c, caller::waiting_for reason) noexcept {
    c.state = reason;
    line_.push_back(c);
  }

  /// Gives the lock to the first in line, if it is free, and returns that caller.
  caller* hand_over() noexcept {
    if (held() || line_.empty()) return nullptr;
    caller& next = line_.front();
    line_.pop_front();
    next.notified_by = nullptr;
    take(next);
    return &next;
  }

 private:
  void take(caller& c) noexcept {
    c.state = caller::waiting_for::its_turn;
    held_.store(true, std::memory_order_release);
  }

  std::atomic<bool> held_{false};
  core::list<caller, in_line> line_;
};

/// A condition.
class wait_queue {
  struct awaiter : std::suspend_always {
    void await_suspend(std::coroutine_handle<> /*self*/) const noexcept {
      who.state = caller::waiting_for::condition;
      queue.waiters_.push_back(who);
      queue.lock_.release();
    }

    wait_queue& queue;
    caller& who;
  };

 public:
  explicit wait_queue(fifo_lock& lock) noexcept : lock_(lock) {}

  /// Releases the lock, and has it again afterwards, notified or interrupted.
  awaiter wait(caller& c) noexcept { return {{}, *this, c}; }

  void notify(std::size_t count) noexcept {
    for (; count > 0 && !waiters_.empty(); --count) {
      caller& oldest = waiters_.front();
      waiters_.pop_front();
      oldest.notified_by = this;
      lock_.enqueue(oldest, caller::waiting_for::lock_again);
    }
  }
  void notify_all() noexcept { notify(std::numeric_limits<std::size_t>::max()); }

 private:
  fifo_lock& lock_;
  core::list<caller, in_line> waiters_;
};

}  // namespace convene::sync
