#pragma once

namespace convene::bench {

/// Times small all-reduces that come one at a time, as a server's do. Returns the exit status.
int measure_latency(bool json, bool trying);

}  // namespace convene::bench
