#pragma once

#include <string_view>
#include <vector>

#include "mesh/context.hpp"

namespace convene::mesh {

/// Carries out `shrink` and `agree`: it matches the members' calls, and carries the votes of their
/// `consensus`. It alone creates a context's `voting` and `chain`, and writes its `agreed_id`.
class survivor_vote {
 public:
  explicit survivor_vote(protocol& owner) noexcept : protocol_(owner) {}

  // For the layers above.

  /// Begins or resumes a shrink of `parent`. Returns the context that will be the new group's.
  context& begin_shrink(operation& op, context& parent, bool needs_quorum);

  /// Begins or resumes an agree on `parent`. Returns the context of its votes.
  context& begin_agree(operation& op, context& parent, bool needs_quorum, bool flag);

  /// Call when an agree has succeeded. Returns its answer, and leaves `ctx`.
  bool end_agree(context& ctx);

  /// Call when either has failed, before leaving its parent. The next such call may resume `ctx`.
  void pause(context& ctx);

  // For the other parts only.

  /// Advances the vote that `ctx` carries, if any, as far as the votes and the links allow.
  void advance(context& ctx);

  /// Advances each of this rank's votes on `parent`, which must have its `votes`.
  void advance_all(const context& parent);

  /// The ranks whose votes `op` is waiting for, if it is a shrink or an agree.
  std::vector<int> awaited(const operation& op) const;

  /// Tells the other members that this rank's call has failed.
  void send_failed(const context& ctx, const error& cause);

  /// Called when `peer` has left `parent` for a group that a shrink of `parent` has made.
  void on_moved_on(context& parent, int peer);

  bool on(context& parent, int peer, frames::shrinking frame, const error& cause);
  bool on(context& parent, int peer, frames::excluded frame);
  bool on(context& ctx, int peer, frames::vote frame, std::string_view payload);
  bool on(context& ctx, int peer, frames::vote_failed frame, const error& cause);

 private:
  context& attach(operation& op, context& parent, context_kind kind, bool needs_quorum, bool flag);
  context& open(context& parent, context_kind kind, bool needs_quorum, bool flag);
  vote_state* state_of(context& ctx) const;
  bool is_cut_off(const context& ctx, int peer) const noexcept;
  void announce(vote_state& s);
  link_state links_in(const context& ctx) const;
  void send_vote(context& ctx);
  void succeed(context& ctx);
  void form_group(context& ctx);

  protocol& protocol_;
};

}  // namespace convene::mesh
