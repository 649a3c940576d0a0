#pragma once

namespace convene::bench {

/// Measures how promptly cancellations and deaths take effect, and what a lane costs, with a second
/// rank that it starts, stops and kills itself. Prints the figures, and returns the exit status.
int measure_failures(bool json);

}  // namespace convene::bench
