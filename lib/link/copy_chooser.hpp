#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <utility>

namespace convene::link {

/// What one way of copying has cost lately, in picoseconds a byte; 0 until it has been timed.
class copy_cost {
 public:
  /// Keeps the lesser of the last two timings, since any one may include a preemption.
  void add(std::size_t bytes, std::chrono::nanoseconds time) noexcept {
    const std::uint64_t cost = 1 + 1000 * static_cast<std::uint64_t>(time.count()) / bytes;
    const std::uint64_t before = std::exchange(last_, cost);
    value_ = before == 0 ? cost : std::min(before, cost);
  }

  std::uint64_t get() const noexcept { return value_; }

 private:
  std::uint64_t last_ = 0;
  std::uint64_t value_ = 0;
};

/// Chooses whether one link's next large message is read by `process_vm_readv`, or goes through the
/// ring. Either can be several times faster: that depends on the processor, on the kernel, and on
/// whether the two cores share a cache just now. So both are timed on real messages, and now and
/// then one takes the slower way, to keep its timing fresh.
class copy_chooser {
 public:
  /// The costs are those of the peer's reads, and of this rank's writes to the ring. A message in
  /// the ring is also copied out, which costs about as much again.
  bool prefers_read(std::uint64_t read_cost, std::uint64_t write_cost) noexcept {
    if (read_cost == 0) return true;
    const bool reads = read_cost < 2 * write_cost;
    if (++since_trial_ < period_) return reads;
    since_trial_ = 0;
    period_ = std::min(2 * period_, longest_period);
    return !reads;
  }

 private:
  static constexpr unsigned longest_period = 256;

  unsigned period_ = 4;  // One message in so many is a trial.
  unsigned since_trial_ = 0;
};

}  // namespace convene::link
