#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include <convene/error.hpp>

#include "mesh/consensus.hpp"

namespace convene::mesh {

struct operation;
struct context;

/// Numbers the calls of `shrink` on a context. The members' calls with the same number match.
struct call_number {
  std::uint64_t shrink = 0;   ///< Which shrink of the context, from 1.
  std::uint64_t attempt = 0;  ///< From 1; it rises after each call that fails.

  friend auto operator<=>(const call_number&, const call_number&) = default;
};

/// A context holds a node from when it is shrunk, and each resulting group's node points to it. So
/// a context's node has more than one owner exactly while this rank is in a later group.
struct shrink_chain {
  std::shared_ptr<shrink_chain> parent;
};

/// The calls of `shrink`, `agree` and `evict` on one context.
struct vote_calls {
  call_number own;     ///< This rank's latest call of `shrink`.
  call_number others;  ///< The latest call that another member has announced.
  error others_cause;  ///< The error that led a member to make the call `others`.
  error exclusion;     ///< Why this rank takes part in no more votes here. It fails every call.
  peer_set excluded;   ///< The members that have sent an `excluded` frame.
  peer_set moved_on;   ///< The members that have left for a group that a shrink made.
  std::map<int, int> evicted;        ///< For each evicted peer, the peer that evicted it.
  std::vector<context*> unfinished;  ///< The forming contexts of this rank's calls, oldest first.
};

/// What the context of a `shrink` or an `agree` holds while it is forming. The votes outlive a call
/// that fails, and the next call resumes them, so a timeout or a cancellation can never lead to a
/// second decision.
struct vote_state {
  vote_state(int self, int mesh_size) : rounds(self, mesh_size) {}

  consensus rounds;
  context* parent = nullptr;  ///< Null until this rank's first call.
  operation* call = nullptr;
  call_number number;                 ///< The number of `call`, or else of the last call.
  bool is_paused = false;             ///< The last call has failed, and the next resumes this.
  std::uint64_t attempts_failed = 0;  ///< The latest attempt that has failed on another member.
  error why_failed;                   ///< That attempt's error.
  error failure;                      ///< Ends the vote for good; no call resumes it.
};

}  // namespace convene::mesh
