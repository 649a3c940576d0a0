#include "mesh/roll_call.hpp"

#include <optional>

namespace convene::mesh {

bool roll_call::hear(int peer, const vote& v) {
  voter& from = voters_[index(peer)];
  if (from.decided) return false;
  from.decided = v.decided;
  if (!counts(peer)) return true;
  if (!v.members[self_]) {
    excluded_by_ = peer;
    return true;
  }
  from.votes.push_back(v);
  return from.votes.size() <= 2;  // It cannot finish a round without our vote.
}

bool roll_call::advance(const peer_set& absent) {
  if (own_.decided) return false;
  for (std::size_t peer = 0; peer < voters_.size(); ++peer) {
    if (awaits(static_cast<int>(peer)) && !absent[peer]) return false;
  }
  // The first round never decides: its votes may be from peers that have long since given up.
  bool unanimous = rounds_++ > 0;
  peer_set common = own_.members;
  std::optional<vote> adopted;
  for (std::size_t peer = 0; peer < voters_.size(); ++peer) {
    if (peer == self_ || !own_.members[peer]) continue;
    std::vector<vote>& votes = voters_[peer].votes;
    if (votes.empty()) {
      common.reset(peer);
      unanimous = false;
      continue;
    }
    if (votes.front().decided) adopted = votes.front();
    unanimous = unanimous && votes.front().members == own_.members;
    common &= votes.front().members;
    votes.erase(votes.begin());
  }
  own_ = adopted.value_or(vote{common, unanimous});
  return true;
}

}  // namespace convene::mesh
