#pragma once

#include <algorithm>
#include <chrono>
#include <ctime>

namespace convene::core {

using clock = std::chrono::steady_clock;
using time_point = clock::time_point;

inline constexpr time_point never = time_point::max();

/// Returns a time that is no earlier than `clock::now()`, and at most 50 ms later, for a fraction
/// of the cost. The kernel's coarse clock is behind by a tick of at most 10 ms, or by five if
/// the processor that keeps it has stalled.
inline time_point shortly_after_now() noexcept {
  timespec coarse{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &coarse);
  return time_point(std::chrono::seconds(coarse.tv_sec) + std::chrono::nanoseconds(coarse.tv_nsec) +
                    std::chrono::milliseconds(50));
}

/// `start + delay`, or `never` if the sum would overflow. A negative delay counts as zero.
constexpr time_point after(time_point start, std::chrono::nanoseconds delay) noexcept {
  return delay >= never - start ? never : start + std::max(delay, std::chrono::nanoseconds(0));
}

}  // namespace convene::core
