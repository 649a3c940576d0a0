#pragma once

#include <string_view>
#include <vector>

#include "mesh/context.hpp"

namespace convene::mesh {

/// Carries out shrinks: it matches the members' calls, and carries the votes of their `consensus`.
/// It alone creates a context's `shrinks`, `shrink` and `chain`, and writes its `agreed_id`.
class survivor_vote {
 public:
  explicit survivor_vote(protocol& owner) noexcept : protocol_(owner) {}

  // For the layers above.

  /// Begins or resumes a shrink of `parent`. Returns the context that will be the new group's.
  context& begin(operation& op, context& parent, bool needs_quorum);

  /// Call when a shrink has failed, before leaving its parent. The next shrink may resume `ctx`.
  void pause(context& ctx);

  // For the other parts only.

  /// Advances the shrink that is forming `ctx`, if any, as far as the votes and the links allow.
  void advance(context& ctx);

  /// The ranks whose votes `op` is waiting for, if it is a shrink.
  std::vector<int> awaited(const operation& op) const;

  /// Tells the other members that this rank's call has failed.
  void send_failed(const context& ctx, const error& cause);

  /// Called when `peer` has left `parent` for a group that a shrink of `parent` has made.
  void on_moved_on(context& parent, int peer);

  bool on(context& parent, int peer, frames::shrinking frame, const error& cause);
  bool on(context& parent, int peer, frames::excluded frame);
  bool on(context& ctx, int peer, frames::vote frame, std::string_view payload);
  bool on(context& ctx, int peer, frames::shrink_failed frame, const error& cause);

 private:
  context& open(context& parent, bool needs_quorum);
  shrink_state* state_of(context& ctx) const;
  void announce(shrink_state& s);
  void advance_all(const context& parent);
  link_state links_in(const context& ctx) const;
  void send_vote(context& ctx);
  void conclude(context& ctx);

  protocol& protocol_;
};

}  // namespace convene::mesh
