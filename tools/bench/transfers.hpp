#pragma once

namespace convene::bench {

/// Compares bundles and channels with plain sends between two ranks, and measures their memory and
/// how late they make a timer. `quick` makes everything small, to show only that it works.
/// Prints the figures, and returns the exit status.
int measure_transfers(bool json, bool quick);

}  // namespace convene::bench
