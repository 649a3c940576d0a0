#pragma once

namespace convene::bench {

/// Measures the loop's longest stall while very many things end. Returns the exit status.
int measure_stalls(bool json);

}  // namespace convene::bench
