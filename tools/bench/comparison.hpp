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

  // Of a round's time over its plain time: the median, the least and the greatest.
  double ratio = 0;
  double best = 0;
  double worst = 0;
};

/// After a round to warm up, the two take turns at going first.
asio::awaitable<comparison> compare_in_turns(std::size_t rounds, const trial& measured,
                                             const trial& plain);

/// What goes above the rows of a table.
std::string comparison_heading(std::string_view title, std::string_view baseline);

/// A row of a table, or a member of a JSON object.
std::string comparison_row(std::string_view label, const comparison& c, std::string_view target,
                           bool json);

}  // namespace convene::bench
