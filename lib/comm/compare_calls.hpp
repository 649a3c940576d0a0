#pragma once

#include "comm/call_log.hpp"
#include "comm/composed_op.hpp"

namespace convene::comm {

/// The arguments and the results of `compare_calls`.
struct comparison {
  /// Whether it is the first step of a composed collective, and so takes that one's place in the
  /// communicator's order. If so, a `failure` fails the collective on every rank.
  bool is_prologue = false;
  error failure;
  std::string_view noun = "entry";  ///< As for `first_difference`.

  error mismatch;  ///< The same on all ranks.
  bool uses_gpus = false;
};

/// Compares every rank's log, over the mesh. That is one all-gather if they match. The private lane
/// of `op` must be open, and both arguments must last as long as `op`.
composed_op::task compare_calls(composed_op& op, const call_log& own, comparison& result);

}  // namespace convene::comm
