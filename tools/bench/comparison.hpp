#pragma once

// Timing one way of doing something against a baseline, on a machine whose speed drifts.

#include <functional>
#include <string>
#include <string_view>

#include <asio/awaitable.hpp>

namespace convene::bench {

/// Does the work once, and returns the seconds that count.
using trial = std::function<asio::awaitable<double>()>;

struct comparison {
  // Medians, in seconds.
  double time = 0;
  double plain = 0;

  // The median, least and greatest ratio of a round's measured time to its plain time.
  double ratio = 0;
  double best = 0;
  double worst = 0;
};

/// Times both trials in each round, alternating which goes first, after one round to warm up.
asio::awaitable<comparison> compare_in_turns(std::size_t rounds, const trial& measured,
                                             const trial& plain);

/// What goes above the rows of a table.
std::string comparison_heading(std::string_view title, std::string_view baseline);

/// A row of a table, or a member of a JSON object.
std::string comparison_row(std::string_view label, const comparison& c, std::string_view target,
                           bool json);

}  // namespace convene::bench
