#pragma once

#include <string>

#include "transfer/composed.hpp"
#include "transfer/manifest_codec.hpp"

namespace convene::transfer {

/// One rank's arguments for the prologue of a composed collective.
struct prologue_args {
  /// Sets `description` and `digest`. `lines` describe the arguments that must be equal on all
  /// ranks. A mismatch's message quotes one line after "rank 3 has ".
  void set_description(std::string lines) noexcept;

  error failure;  ///< Set if this rank's arguments are invalid, which fails every rank.
  std::string description;
  std::uint64_t digest = 0;
  manifest_head head;           ///< The head of the root's manifest, for `broadcast_bundle`.
  bool mismatch_breaks = true;  ///< Whether differing descriptions break the communicator.
};

/// Begins a composed collective: takes its place in the order and opens its lane. It returns only
/// if all ranks have called the same collective, with the same description, and then replaces
/// `own.head` with the root's. `own` must last as long as `op`.
task run_prologue(composed_op& op, prologue_args& own, int root = 0);

/// Runs a barrier on the private lane of `op`.
task run_barrier(composed_op& op);

}  // namespace convene::transfer
