#pragma once

#include <string>

#include "transfer/composed.hpp"
#include "transfer/manifest_codec.hpp"

namespace convene::transfer {

/// One rank's arguments for the prologue of a composed collective.
struct prologue_args {
  /// `lines` are what all ranks must have alike, each to follow "rank 3 has ".
  void set_description(std::string lines) noexcept;

  error failure;  ///< What is wrong with its own arguments.
  std::string description;
  std::uint64_t digest = 0;
  manifest_head head;           ///< A root's.
  bool mismatch_breaks = true;  ///< Terms that differ put the communicator's order in doubt.
};

/// Begins a composed collective: takes its place in the order and opens its lane. It goes on only
/// if all ranks have called the same collective, with the same description, and then replaces
/// `own.head` with the root's. `own` must last as long as `op`.
task run_prologue(composed_op& op, prologue_args& own, int root = 0);

/// Goes on once every rank has come this far.
task run_barrier(composed_op& op);

}  // namespace convene::transfer
