#pragma once

namespace convene::bench {

/// How long the loop is held at once while very many things end. Returns the exit status.
int measure_stalls(bool json);

}  // namespace convene::bench
