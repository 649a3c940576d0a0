#pragma once

#include <optional>
#include <vector>

#include "mesh/group.hpp"
#include "mesh/tally.hpp"

namespace convene::mesh {

/// One member's state machine for agreeing on a group's survivors, and on whether every member's
/// flag is true, whichever ranks die and whichever links fail meanwhile. It is leaderless Paxos, in
/// which a round is a ballot; docs/design.md gives the rules and why they are safe. `survivor_vote`
/// carries the votes.
///
/// Links must keep their order, and report their end only after the votes that they carried.
class consensus {
 public:
  consensus(int self, int mesh_size) : self_(self), voters_(mesh_size) {}

  /// `members` are the group's peers in rank order. The caller then sends `own()` to them.
  void begin(std::vector<int> members, bool needs_quorum, std::uint64_t id, bool flag,
             const link_state& links);

  /// Queues a peer's vote, even before `begin`. Returns false if the vote violates the protocol.
  bool receive(int peer, const vote& v);

  /// Treats the link from `peer` as ended although its votes still come, as after an eviction.
  /// They then only show whether it is a rival, or bring the decision.
  void ignore(int peer) noexcept {
    voters_[peer].is_ignored = true;
    voters_[peer].votes.clear();
  }

  /// Ends the round if all its votes are here. Returns true if there is a new `own()` to send.
  bool advance(const link_state& links);

  const vote& own() const noexcept { return own_; }

  /// Whether another member has sent the decision, which `advance` then adopts.
  bool has_decision() const noexcept { return decision_.has_value(); }

  /// Whether `peer` has not voted in this round. The round waits for it only while it is linked.
  bool awaits(int peer) const noexcept { return peer != self_ && voters_[peer].votes.empty(); }

  /// Whether no quorum has been found or reported for two rounds. This member then stops voting.
  bool lacks_quorum() const noexcept { return rounds_without_quorum_ == 2; }

  bool needs_quorum() const noexcept { return needs_quorum_; }

 private:
  struct voter {
    std::vector<vote> votes;  // For this round and the next.
    bool decided = false;
    bool is_ignored = false;
  };

  /// A proposal that all its members made in one round.
  struct unanimity {
    peer_set proposal;
    bool has_quorum = false;
  };

  vote next_vote(const tally& votes, const link_state& links);
  link_state trusted(link_state links) const noexcept;

  int self_;
  per_peer<voter> voters_;
  std::vector<int> members_;
  bool needs_quorum_ = true;
  vote own_;
  std::uint32_t round_ = 0;
  std::optional<unanimity> last_round_;
  std::optional<vote> decision_;  // As received from another member.
  peer_set rivals_;               // Members that have proposed to go on without this member.
  int rounds_without_quorum_ = 0;
};

}  // namespace convene::mesh
