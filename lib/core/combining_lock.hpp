#pragma once

#include <atomic>
#include <memory>
#include <utility>

#include "core/memory.hpp"

namespace convene::core {

/// A lock that nobody waits for. A thread that finds it taken leaves its work for the holder, who
/// runs all such work, in order, before unlocking.
///
/// The release in `try_unlock` pairs with the acquire in `try_lock`, or in a `defer` that takes the
/// lock. The release in `defer` publishes the work to the exchange in `run_deferred`.
class combining_lock {
 public:
  bool try_lock() noexcept {
    entry* expected = nullptr;
    return top_.compare_exchange_strong(expected, &bottom_, std::memory_order_acquire);
  }

  /// Leaves `work` for the holder. Returns true if the lock has meanwhile become free: then the
  /// caller holds it, and `work` is waiting for its `run_deferred`. The work must not throw.
  template <class Work>
  bool defer(Work work) {
    entry* added = nullptr;
    retry_allocation([&] { added = new entry_for<Work>(std::move(work)); });
    entry* top = top_.load(std::memory_order_relaxed);
    do {
      added->below = top != nullptr ? top : &bottom_;
    } while (!top_.compare_exchange_weak(top, added, std::memory_order_acq_rel));
    return top == nullptr;
  }

  /// Runs the deferred work, oldest first. Returns whether there was any. Requires the lock.
  bool run_deferred() {
    // Relaxed is enough: work that this load misses makes `try_unlock` fail.
    if (top_.load(std::memory_order_relaxed) == &bottom_) return false;
    entry* oldest = nullptr;
    for (entry* e = top_.exchange(&bottom_, std::memory_order_acq_rel); e != &bottom_;) {
      entry* below = std::exchange(e->below, oldest);
      oldest = std::exchange(e, below);
    }
    while (oldest != nullptr) {
      const std::unique_ptr<entry> current(std::exchange(oldest, oldest->below));
      current->run();
    }
    return true;
  }

  /// Requires the lock. Returns false, and keeps the lock, if there is deferred work to run first.
  bool try_unlock() noexcept {
    entry* expected = &bottom_;
    return top_.compare_exchange_strong(expected, nullptr, std::memory_order_release,
                                        std::memory_order_relaxed);
  }

 private:
  struct entry {
    virtual ~entry() = default;
    virtual void run() {}
    entry* below = nullptr;
  };

  template <class Work>
  struct entry_for final : entry {
    explicit entry_for(Work&& w) : work(std::move(w)) {}
    void run() override { work(); }
    Work work;
  };

  entry bottom_;
  std::atomic<entry*> top_{nullptr};  // Null when free; otherwise a stack that ends in `bottom_`.
};

}  // namespace convene::core
