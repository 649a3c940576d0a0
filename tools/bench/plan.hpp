#pragma once

#include <array>
#include <chrono>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include <convene/dtype.hpp>

namespace convene::bench {

enum class operation {
  all_reduce,
  reduce,
  reduce_scatter,
  broadcast,
  barrier,
  all_gather,
  all_gather_v,
  gather,
  scatter,
  all_to_all,
  all_to_all_v,
  ping_pong,
};

inline constexpr std::array<std::string_view, 12> operation_names{
    "all_reduce",   "reduce", "reduce_scatter", "broadcast",  "barrier",      "all_gather",
    "all_gather_v", "gather", "scatter",        "all_to_all", "all_to_all_v", "ping_pong"};

constexpr std::string_view to_string(operation op) {
  return operation_names[static_cast<std::size_t>(op)];
}

constexpr bool reduces(operation op) { return op <= operation::reduce_scatter; }

/// What `convene-bench` can measure instead of an operation.
enum class study {
  none,
  responsiveness,
  failures,
  stalls,
  sync,
  transfers,
  graphs,
  latency,
  overlap,
  growth,
  joining,
  views,
  resharding
};

/// What to measure.
struct plan {
  operation op = operation::all_reduce;
  dtype type = dtype::float32;
  reduce_op reduction = reduce_op::sum;
  std::vector<std::size_t> sizes;  ///< Each is the size of the larger buffer, in bytes.
  std::chrono::duration<double> time_per_size{};
  bool in_place_too = true;
  bool json = false;
  bool allocate = false;
  bool rewrite = false;
  bool crowded = false;
  int requests = 0;  ///< How many requests run the operation at once; 0 for one call at a time.
  study instead = study::none;
  int local_ranks = 0;  ///< How many in-process ranks `growth` makes; 0 if ranks are processes.
};

/// Returns the plan, or an exit status if it has printed help or an error.
std::variant<plan, int> parse_plan(int argc, char** argv);

}  // namespace convene::bench
