#include "mesh/consensus.hpp"

#include <algorithm>
#include <utility>

namespace convene::mesh {

void consensus::begin(std::vector<int> members, bool needs_quorum, std::uint64_t id, bool flag,
                      const link_state& links) {
  members_ = std::move(members);
  needs_quorum_ = needs_quorum;
  round_ = 1;
  own_.links = trusted(links);
  own_.proposal = links.linked;
  own_.own_id = id;
  own_.own_flag = flag;
  tally alone(members_, needs_quorum_);
  alone.add(self_, own_);
  own_.has_quorum = alone.has_quorum(own_.proposal);
}

/// Removes the `rivals_` from `links.gone`. A rival may have helped another side to a quorum before
/// it went, so it must still be counted among the members.
link_state consensus::trusted(link_state links) const noexcept {
  links.gone &= ~rivals_;
  return links;
}

bool consensus::receive(int peer, const vote& v) {
  voter& from = voters_[peer];
  if (peer == self_ || std::exchange(from.decided, v.decided)) return false;
  if (from.decided) {
    if (!decision_) decision_ = v;
    return true;
  }
  if (!v.proposal[static_cast<std::size_t>(self_)]) rivals_.set(static_cast<std::size_t>(peer));
  if (!from.is_ignored) from.votes.push_back(v);
  return from.votes.size() <= 2;  // The peer cannot finish a round without our vote.
}

bool consensus::advance(const link_state& links) {
  if (own_.decided || lacks_quorum()) return false;
  if (decision_) {
    own_.proposal = decision_->proposal;
    own_.accepted_id = decision_->accepted_id;
    own_.accepted_flag = decision_->accepted_flag;
    own_.decided = true;
    return true;
  }
  const auto is_missing = [&](int peer) {
    return links.linked[static_cast<std::size_t>(peer)] && awaits(peer);
  };
  if (std::ranges::any_of(members_, is_missing)) return false;

  tally votes(members_, needs_quorum_);
  bool may_find_quorum = own_.has_quorum;
  votes.add(self_, own_);
  for (const int peer : members_) {
    const std::vector<vote>& queue = voters_[peer].votes;
    if (queue.empty()) continue;
    votes.add(peer, queue.front());
    may_find_quorum = may_find_quorum || queue.front().has_quorum;
  }
  // A death counts against a quorum until the next round's votes have reported it.
  may_find_quorum = may_find_quorum || trusted(links).gone != own_.links.gone;
  own_ = next_vote(votes, links);
  for (voter& from : voters_) {
    if (!from.votes.empty()) from.votes.erase(from.votes.begin());
  }
  ++round_;
  // A set that one member has found takes a round to reach the others.
  rounds_without_quorum_ = may_find_quorum || own_.has_quorum ? 0 : rounds_without_quorum_ + 1;
  return !lacks_quorum();
}

vote consensus::next_vote(const tally& votes, const link_state& links) {
  const peer_set& side = own_.proposal;
  vote next = own_;
  const std::optional<unanimity> before = std::exchange(last_round_, std::nullopt);
  if (votes.all_of(side, [&](const vote& v) { return v.proposal == side; })) {
    last_round_ = {side, votes.has_quorum(side)};
    const bool is_stable = before && before->proposal == side;
    if (is_stable &&
        votes.all_of(side, [&](const vote& v) { return v.accepted_in == round_ - 1; })) {
      next.proposal = own_.accepted;
      next.decided = true;
      return next;
    }
    const bool is_everybody = votes.all_of(
        side, [&](const vote& v) { return (side | v.links.gone).count() == members_.size(); });
    const vote& latest = votes.latest_to_accept(side);
    // If this side is everybody, only dead members can have decided on another set.
    const bool is_free = latest.accepted_in == 0 || (is_everybody && is_stable);
    const bool may_accept = (is_everybody && is_free) || (is_stable && before->has_quorum);
    if (may_accept && (side & ~links.linked).none()) {
      next.accepted = is_free ? side : latest.accepted;
      next.accepted_id = is_free ? votes.first_of(side).own_id : latest.accepted_id;
      // An accepted flag outlives its set, since a member that has died may have acted on it.
      next.accepted_flag = latest.accepted_in != 0
                               ? latest.accepted_flag
                               : side.count() == members_.size() &&
                                     votes.all_of(side, [](const vote& v) { return v.own_flag; });
      next.accepted_in = round_;
    }
  }
  next.links = trusted(links);
  next.proposal = votes.best_proposal(self_, links.linked);
  next.has_quorum = votes.has_quorum(next.proposal);
  return next;
}

}  // namespace convene::mesh
