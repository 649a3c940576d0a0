#pragma once

#include <cstddef>

namespace convene::bench {

/// Measures how much of an all-reduce a progress thread hides. Returns the exit status.
int measure_overlap(bool json, std::size_t bytes);

}  // namespace convene::bench
