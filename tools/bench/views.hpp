#pragma once

namespace convene::bench {

/// Between two ranks: strided views against contiguous memory. Returns the exit status.
int measure_views(bool json, bool quick);

}  // namespace convene::bench
