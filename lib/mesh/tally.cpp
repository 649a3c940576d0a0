#include "mesh/tally.hpp"

#include <algorithm>

namespace convene::mesh {

tally::tally(std::span<const int> members, bool needs_quorum)
    : members_(members),
      needs_quorum_(needs_quorum),
      votes_(static_cast<std::size_t>(std::ranges::max(members)) + 1) {}

void tally::add(int peer, const vote& v) {
  voters_.set(static_cast<std::size_t>(peer));
  votes_[static_cast<std::size_t>(peer)] = &v;
}

std::vector<std::size_t> tally::list(const peer_set& set) const {
  std::vector<std::size_t> peers;
  for (const int member : members_) {
    if (const auto peer = static_cast<std::size_t>(member); set[peer]) peers.push_back(peer);
  }
  return peers;
}

const vote& tally::latest_to_accept(const peer_set& set) const {
  return *votes_[std::ranges::max(list(set), {},
                                  [this](std::size_t peer) { return votes_[peer]->accepted_in; })];
}

peer_set tally::gone_for(const peer_set& set) const {
  peer_set gone;
  for (const std::size_t peer : list(set & voters_)) gone |= votes_[peer]->links.gone;
  return gone;
}

bool tally::has_quorum(const peer_set& set) const {
  if (!needs_quorum_) return true;
  const std::vector<std::size_t> counted = list(set | ~gone_for(set));
  const std::size_t twice = 2 * set.count();
  return twice > counted.size() || (twice == counted.size() && set[counted.front()]);
}

tally::conflicts tally::conflicts_in(const peer_set& set, bool counts_stalls) const {
  conflicts between(votes_.size());
  for (const std::size_t peer : list(set)) {
    const link_state& links = votes_[peer]->links;
    const peer_set bad = set & (counts_stalls ? links.suspects | ~links.linked : ~links.linked);
    if (bad.none()) continue;
    for (const std::size_t other : list(bad)) {
      if (other == peer) continue;
      between[peer].set(other);
      between[other].set(peer);  // `other` may not have noticed the fault yet.
    }
  }
  return between;
}

/// Greedily finds a subset of `candidates` that has no conflict and includes `kept`. Each step
/// keeps the candidate that rules out the fewest others.
peer_set tally::find_clique(peer_set candidates, const conflicts& between,
                            const peer_set& kept) const {
  for (const std::size_t peer : list(kept)) candidates &= ~between[peer];
  std::vector<std::size_t> open = list(candidates);
  const auto cost = [&](std::size_t peer) { return (between[peer] & candidates).count(); };
  while (true) {
    std::erase_if(open, [&](std::size_t peer) { return !candidates[peer] || cost(peer) == 0; });
    if (open.empty()) return candidates;
    candidates &= ~between[std::ranges::min(open, {}, cost)];
  }
}

/// A host that was silent for a while may have lost only one of its links. By size alone, the
/// healthy rank at the other end would be left out as often as that host. But all the silent host's
/// links have stalled, so `stable_members` ranks above `members`.
tally::score tally::score_of(const peer_set& set) const {
  score m{.has_quorum = has_quorum(set),
          .stable_members = find_clique(set, conflicts_in(set, true), {}).count(),
          .members = set.count(),
          .ranks = {}};
  for (const int member : members_) {
    const auto peer = static_cast<std::size_t>(member);
    m.ranks.push_back(set[peer]);
    if (set[peer]) m.stability -= static_cast<std::ptrdiff_t>(votes_[peer]->links.suspects.count());
  }
  return m;
}

peer_set tally::best_proposal(int self, const peer_set& reachable) const {
  const auto own = static_cast<std::size_t>(self);
  const peer_set candidates = (voters_ & reachable & ~gone_for(voters_)).set(own);
  const conflicts lost_links = conflicts_in(candidates, false);
  const peer_set alone = peer_set().set(own);
  const peer_set sound = find_clique(candidates, conflicts_in(candidates, true), alone);
  std::vector<peer_set> sets{find_clique(candidates, lost_links, sound)};
  const auto consider = [&](const peer_set& set) {
    if (!set[own] || (set & ~candidates).any() || std::ranges::find(sets, set) != sets.end())
      return;
    if (all_of(set, [&](const vote& v) { return (set & ~v.links.linked).none(); }))
      sets.push_back(set);
  };
  consider(find_clique(candidates, lost_links, alone));
  for (const std::size_t peer : list(voters_)) consider(votes_[peer]->proposal);
  if (sets.size() == 1) return sets.front();
  std::vector<score> scores;
  scores.reserve(sets.size());
  for (const peer_set& set : sets) scores.push_back(score_of(set));
  return sets[static_cast<std::size_t>(std::ranges::max_element(scores) - scores.begin())];
}

}  // namespace convene::mesh
