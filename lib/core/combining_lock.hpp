#pragma once

#include <atomic>
#include <memory>
#include <utility>

#include "core/memory.hpp"

namespace convene::core {

/// A lock that nobody waits for. A thread that finds it taken leaves its work for the holder, who
/// runs all such work, in order, before letting go.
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

  /// For the holder. Returns whether there was any work.
  bool run_deferred() {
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

  /// For the holder. Fails if work has been deferred.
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
