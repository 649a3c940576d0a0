#pragma once

namespace convene::bench {

/// Measures what the rest of a server feels of convene, and prints the worst figures of any rank.
/// Returns the exit status.
int measure_responsiveness(bool json);

}  // namespace convene::bench
