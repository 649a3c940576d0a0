#pragma once

#include <chrono>

#include <asio/awaitable.hpp>

namespace convene::bench {

/// The most resident memory that this process has had.
double peak_mebibytes();

struct lateness {
  double p99_ms = 0;
  double worst_ms = 0;
};

/// Runs `work`, and returns how late a timer with that period was on the same loop meanwhile.
asio::awaitable<lateness> lateness_during(asio::awaitable<void> work,
                                          std::chrono::nanoseconds period);

/// Measures how convene affects a server's other work, and prints the worst figures of any rank.
/// Returns the exit status.
int measure_responsiveness(bool json);

}  // namespace convene::bench
