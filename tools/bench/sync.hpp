#pragma once

namespace convene::bench {

/// Times rounds of the barriers, and the agreement in front of a backend, between two coroutines on
/// one thread. Prints the figures, and returns the exit status.
int measure_sync(bool json);

}  // namespace convene::bench
