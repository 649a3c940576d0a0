#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace convene::bench {

/// The sample that has `percent` of them below it: at 100, the greatest. It throws if there is
/// none.
inline double percentile_of(std::vector<double> samples, std::size_t percent) {
  std::ranges::sort(samples);
  return samples.at(std::min(samples.size() * percent / 100, samples.size() - 1));
}

inline double median_of(const std::vector<double>& samples) { return percentile_of(samples, 50); }

}  // namespace convene::bench
