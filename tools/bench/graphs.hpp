#pragma once

namespace convene::bench {

/// Measures compiled graphs on two ranks: round trips against plain sends, pipelines against their
/// stages alone, and the growth of memory. `quick` does little of each, to show only that it works.
/// Prints the figures, and returns the exit status.
int measure_graphs(bool json, bool quick);

}  // namespace convene::bench
