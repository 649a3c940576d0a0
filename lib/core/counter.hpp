#pragma once

#include <atomic>
#include <cstdint>

namespace convene::core {

/// A total that any thread may read, and only one at a time may add to. So it costs no more than a
/// plain integer.
class counter {
 public:
  void add(std::uint64_t amount = 1) noexcept {
    value_.store(value_.load(std::memory_order_relaxed) + amount, std::memory_order_release);
  }

  /// For a counter that several threads add to. None of them may use `add`.
  void add_atomically() noexcept { value_.fetch_add(1, std::memory_order_release); }

  std::uint64_t get() const noexcept { return value_.load(std::memory_order_acquire); }

 private:
  std::atomic<std::uint64_t> value_{0};
};

}  // namespace convene::core
