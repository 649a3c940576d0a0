#pragma once

namespace convene::bench {

/// Measures what a group costs each rank: in this process if `local_ranks` is not 0. Returns the
/// exit status.
int measure_growth(bool json, int local_ranks);

}  // namespace convene::bench
