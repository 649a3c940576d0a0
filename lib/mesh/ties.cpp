// The node's part in an operation whose data goes by other means. Its transfers are then *ties*:
// offers that match as usual but are never granted. They stay until it ends, so that word can
// follow them by their tickets, whatever becomes of the lane.

#include <algorithm>

#include "core/failure.hpp"
#include "mesh/node.hpp"

namespace convene::mesh {

void node::announce(exchange& x, transfer& t, int rank, std::size_t size) {
  t.rank = rank;
  if (x.home == nullptr) return;
  const int peer = x.home->ranks->peer_of(rank);
  if (is_absent(*x.home, peer)) {
    track(x, t, peer, size, transfer::phase::posted);
    return strand(x, peer);
  }
  track(x, t, peer, size, transfer::phase::queued);
  make_offer(x, t, of(peer));
  if (write_now(of(peer), t.head, t.payload)) return frame_sent(t);
  of(peer).out.push(t);
  want_write(peer);
}

void node::send_word(const transfer& tie, frame_type type, std::uint64_t stamp) {
  if (tie.state == transfer::phase::posted) return;
  notify(tie.peer, {.type = type,
                    .detail = static_cast<std::uint8_t>(tie.state == transfer::phase::heard),
                    .sequence = stamp,
                    .number = tie.head.number});
}

bool node::on_word(int peer, const header& head) {
  const auto& tickets = head.detail != 0 ? of(peer).sending : of(peer).receiving;
  const auto found = tickets.find(head.number);
  if (found == tickets.end()) return true;  // Given up meanwhile.
  transfer& t = *found->second;
  const bool stamps = head.type == frame_type::stamp;
  const bool vouches = head.type == frame_type::vouch;
  if (!t.owner->has_ties() || vouches != (t.stamp != 0) || stamps != (head.sequence != 0))
    return false;
  t.confirmed = true;
  t.vouched = vouches;
  if (stamps) t.stamp = head.sequence;
  make_ready(*t.owner);
  return true;
}

/// The ranks that are furthest behind, since the others are waiting for them too.
std::vector<int> node::awaited_ties(const exchange& x) {
  std::vector<int> unconfirmed;
  std::vector<int> unstamped;
  for (const transfer& t : x.transfers) {
    if (t.stamp != 0 || t.state == transfer::phase::offered) continue;
    (t.confirmed ? unstamped : unconfirmed).push_back(t.rank);
  }
  return unconfirmed.empty() ? unstamped : unconfirmed;
}

void node::commit(exchange& x) {
  lane& l = *x.home;
  finish(x);
  x.home = &l;
  x.bond = exchange::pledge::committed;
  l.root().committed.push_back(x);
}

void node::untie(exchange& x) {
  while (!x.transfers.empty()) withdraw(x.transfers.front(), {}, false);
  finish(x);
}

/// Some ranks may start the operation and others not, so none may start another in its group.
void node::break_commitment(lane& l, const error& cause) {
  lane& root = l.root();
  if (root.sealed || cause == errc::peer_lost) return seal(root, cause);
  seal(root, error(errc::aborted,
                   fmt::format("an operation was cut short in the backend: {}", cause.message()),
                   {cause.ranks().begin(), cause.ranks().end()}));
}

void node::fail_committed(lane& root, int lost_peer) {
  for (auto it = root.committed.begin(); it != root.committed.end();) {
    exchange& x = *it++;
    if (x.home->of(lost_peer).left ||
        std::ranges::find(x.transfers, lost_peer, &transfer::peer) == x.transfers.end()) {
      continue;
    }
    // Without the only other rank's stamp, no survivor can have started it.
    if (x.point_to_point() && x.own.stamp == 0) x.bond = exchange::pledge::released;
    abandon(x, absence(*x.home, lost_peer), false);
    if (root.sealed) return;  // It has taken all the others with it.
  }
}

}  // namespace convene::mesh
