#pragma once

// Measurements that start their own second rank, so that they can stop or kill it.

#include <sys/types.h>

#include <chrono>
#include <span>
#include <string_view>
#include <vector>

#include <asio/awaitable.hpp>

#include <convene/communicator.hpp>

namespace convene::bench {

using milliseconds = std::vector<double>;

/// What both ranks run. On rank 0, `peer` is rank 1's process.
using play = asio::awaitable<milliseconds> (*)(communicator world, pid_t peer);

struct figure {
  const char* key;
  const char* label;
  play p;
  int runs = 1;
};

/// Measures each figure, and prints the median and the worst of its samples.
void print_figures(std::span<const figure> figures, std::string_view heading, bool json);

asio::awaitable<void> pause(std::chrono::nanoseconds delay);

}  // namespace convene::bench
