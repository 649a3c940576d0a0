#pragma once

#include <algorithm>
#include <chrono>

namespace convene::core {

using clock = std::chrono::steady_clock;
using time_point = clock::time_point;

inline constexpr time_point never = time_point::max();

/// `start + delay`, or `never` if the sum would overflow. A negative delay counts as zero.
constexpr time_point after(time_point start, std::chrono::nanoseconds delay) noexcept {
  return delay >= never - start ? never : start + std::max(delay, std::chrono::nanoseconds(0));
}

}  // namespace convene::core
