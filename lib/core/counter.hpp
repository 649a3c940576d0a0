#pragma once

#include <atomic>
#include <cstdint>

namespace convene::core {

/// A total that any thread may read. Only one thread at a time may `add`, which therefore costs no
/// more than for a plain integer. Each addition's release pairs with the acquire in `get`, so a
/// reader that sees an addition also sees the earlier additions to other counters.
class counter {
 public:
  void add(std::uint64_t amount = 1) noexcept {
    value_.store(value_.load(std::memory_order_relaxed) + amount, std::memory_order_release);
  }

  /// Adds 1 to a counter that several threads add to at once. None of them may use `add`.
  void add_atomically() noexcept { value_.fetch_add(1, std::memory_order_release); }

  std::uint64_t get() const noexcept { return value_.load(std::memory_order_acquire); }

 private:
  std::atomic<std::uint64_t> value_{0};
};

}  // namespace convene::core
