#pragma once

#include <optional>
#include <vector>

#include "mesh/tally.hpp"

namespace convene::mesh {

/// One member's part in agreeing on who goes on after a shrink, whoever dies and whichever links
/// fail meanwhile. It is Paxos with no leader, in which a round is a ballot; docs/architecture.md
/// gives the rules, and why they are safe.
///
/// It relies on links that keep their order, and whose end is reported only after their votes.
class consensus {
 public:
  consensus(int self, int mesh_size) : self_(self), voters_(static_cast<std::size_t>(mesh_size)) {}

  /// `members` are the group's peers in rank order. Then send `own()`.
  void begin(std::vector<int> members, bool needs_quorum, std::uint64_t id,
             const link_state& links);

  /// Takes a peer's vote, even before `begin`. Returns false if no honest peer could have sent it.
  bool receive(int peer, const vote& v);

  /// Ends the round if it can, and returns whether it did. If so, send `own()`.
  bool advance(const link_state& links);

  const vote& own() const noexcept { return own_; }

  /// Whether another member has sent the decision, which `advance` then adopts.
  bool has_decision() const noexcept { return decision_.has_value(); }

  /// Whether the round needs a vote from `peer`, for as long as there is a link to it.
  bool awaits(int peer) const noexcept {
    return peer != self_ && voters_[static_cast<std::size_t>(peer)].votes.empty();
  }

  /// Whether neither this member nor any whose votes it gets finds a quorum. It then stops voting.
  bool lacks_quorum() const noexcept { return rounds_without_quorum_ == 2; }

  bool needs_quorum() const noexcept { return needs_quorum_; }

 private:
  struct voter {
    std::vector<vote> votes;  // For this round and the next.
    bool decided = false;
  };

  /// A proposal that all its members made in one round.
  struct unanimity {
    peer_set proposal;
    bool has_quorum = false;
  };

  vote next_vote(const tally& votes, const link_state& links);
  link_state trusted(link_state links) const noexcept;

  int self_;
  std::vector<voter> voters_;
  std::vector<int> members_;
  bool needs_quorum_ = true;
  vote own_;
  std::uint32_t round_ = 0;
  std::optional<unanimity> last_round_;
  std::optional<vote> decision_;  // As received from another member.
  peer_set rivals_;               // Those that have proposed to go on without this member.
  int rounds_without_quorum_ = 0;
};

}  // namespace convene::mesh
