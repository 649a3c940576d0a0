#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "mesh/vote.hpp"

namespace convene::mesh {

/// The votes that one member has for one round, and the search among them for the best survivors.
///
/// A result about a set depends only on the votes of that set's members. Each member has all those
/// votes, so they judge the set alike, whichever other votes they receive.
class tally {
 public:
  /// `members` are the group's peers in rank order, and must outlive the tally.
  tally(std::span<const int> members, bool needs_quorum);

  /// `v` must outlive the tally.
  void add(int peer, const vote& v);

  /// Whether every member of `set` has voted, and `holds(vote)` for each.
  template <class Predicate>
  bool all_of(const peer_set& set, Predicate holds) const {
    if ((set & ~voters_).any()) return false;
    return std::ranges::all_of(list(set), [&](std::size_t peer) { return holds(*votes_[peer]); });
  }

  /// These return the vote of the lowest rank in `set`, and the vote with the latest `accepted_in`.
  /// Every member of `set` must have voted.
  const vote& first_of(const peer_set& set) const { return *votes_[list(set).front()]; }
  const vote& latest_to_accept(const peer_set& set) const;

  /// Whether `set` is more than half of the members that none of `set` knows to be gone, or exactly
  /// half and includes the lowest rank among them.
  bool has_quorum(const peer_set& set) const;

  /// Returns the best fully linked set within `reachable` that includes `self`. The candidates are
  /// the results of a greedy search, and every voter's proposal.
  peer_set best_proposal(int self, const peer_set& reachable) const;

 private:
  /// For each peer, the peers with which it cannot be in one set.
  using conflicts = std::vector<peer_set>;

  /// Ranks a set. The greater score is the better set.
  struct score {
    bool has_quorum = false;
    std::size_t stable_members = 0;  ///< The most members that have had no stall between them.
    std::size_t members = 0;
    std::ptrdiff_t stability = 0;  ///< Minus the number of stalls that the members have seen.
    std::vector<bool> ranks;       ///< Membership by rank, so that lower ranks win a tie.

    friend auto operator<=>(const score&, const score&) = default;
  };

  /// The members of `set`, in rank order.
  std::vector<std::size_t> list(const peer_set& set) const;
  peer_set gone_for(const peer_set& set) const;
  conflicts conflicts_in(const peer_set& set, bool counts_stalls) const;
  peer_set find_clique(peer_set candidates, const conflicts& between, const peer_set& kept) const;
  score score_of(const peer_set& set) const;

  std::span<const int> members_;
  bool needs_quorum_;
  peer_set voters_;
  std::vector<const vote*> votes_;  // By peer.
};

}  // namespace convene::mesh
