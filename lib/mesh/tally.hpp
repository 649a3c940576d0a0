#pragma once

#include <span>
#include <vector>

#include "mesh/vote.hpp"

namespace convene::mesh {

/// The votes that one member has for one round, and what follows from them about who should go on.
///
/// What it says of a set depends only on the votes of that set's members. Each of them has all of
/// those, so they judge the set alike, whoever else's votes they receive.
class tally {
 public:
  /// `members` are the group's peers in rank order, and outlive it.
  tally(std::span<const int> members, bool needs_quorum);

  /// `v` outlives it.
  void add(int peer, const vote& v);

  /// Whether every member of `set` has voted, and `holds(vote)` for each.
  template <class Predicate>
  bool all_of(const peer_set& set, Predicate holds) const {
    if ((set & ~voters_).any()) return false;
    for (const std::size_t peer : list(set)) {
      if (!holds(*votes_[peer])) return false;
    }
    return true;
  }

  /// Of the votes of `set`, all of whom have voted: the lowest rank's, and one that has accepted
  /// most lately.
  const vote& first_of(const peer_set& set) const { return *votes_[list(set).front()]; }
  const vote& latest_to_accept(const peer_set& set) const;

  /// Whether `set` is more than half of the members that it does not know to be gone, or half with
  /// the lowest rank among them.
  bool has_quorum(const peer_set& set) const;

  /// The best set within `reachable` that holds `self`, and whose members all have links to each
  /// other: the best that it finds itself, or that any voter proposes.
  peer_set best_proposal(int self, const peer_set& reachable) const;

 private:
  /// By peer: those with which it cannot be in one set.
  using conflicts = std::vector<peer_set>;

  /// The greater is the better set.
  struct score {
    bool has_quorum = false;
    std::size_t stable_members = 0;  ///< The most that have had no stall between them.
    std::size_t members = 0;
    std::ptrdiff_t stability = 0;  ///< Minus the stalls that they have seen.
    std::vector<bool> ranks;       ///< Which it holds, so that the lower ones decide a tie.

    friend auto operator<=>(const score&, const score&) = default;
  };

  /// In rank order.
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
