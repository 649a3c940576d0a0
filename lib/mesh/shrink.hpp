#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <convene/error.hpp>

#include "mesh/consensus.hpp"

namespace convene::mesh {

struct operation;
struct context;

/// Which call of `shrink` on a lane it is. Calls with one number meet.
struct call_number {
  std::uint64_t shrink = 0;   ///< From 1.
  std::uint64_t attempt = 0;  ///< From 1; it rises with each call that is given up.

  friend auto operator<=>(const call_number&, const call_number&) = default;
};

/// A lane holds one from when it is shrunk, and so does each group that comes of that. So an
/// ancestry has more than one owner exactly while this rank is in a later group.
struct ancestry {
  std::shared_ptr<ancestry> parent;
};

/// The calls of `shrink` on one lane.
struct shrink_calls {
  call_number own;  ///< The latest.
  call_number others;
  error others_cause;                ///< What the member that has made that call was reacting to.
  error exclusion;                   ///< This rank may never go on from here. It fails every call.
  peer_set excluded;                 ///< The members that have said the same.
  peer_set moved_on;                 ///< Those that have left it for a group that came of it.
  std::vector<context*> unfinished;  ///< Oldest first.
};

/// What the lane of a shrink holds while it is forming. The votes outlive a call that fails, and
/// the next call goes on with them, so giving up can never let a second group form.
struct shrink_state {
  shrink_state(int self, int mesh_size) : votes(self, mesh_size) {}

  consensus votes;
  context* parent = nullptr;  ///< Null until this rank has called.
  operation* call = nullptr;
  call_number number;                 ///< Of that call, or the last.
  bool is_paused = false;             ///< It waits for the next call.
  std::uint64_t attempts_failed = 0;  ///< By any other member,
  error why_failed;                   ///< and its latest reason.
  error failure;                      ///< Ends it for good.
};

}  // namespace convene::mesh
