// The node's part in a shrink: it carries the votes of the `roll_call`.

#include <algorithm>
#include <cstring>

#include "core/failure.hpp"
#include "mesh/node.hpp"

namespace convene::mesh {

static_assert(std::is_trivially_copyable_v<peer_set> && sizeof(peer_set) == max_peers / 8);

lane& node::begin_shrink(exchange& x, lane& parent) {
  lane& l =
      parent.shelf.empty() ? open(parent, {.kind = lane_kind::shrink}) : *parent.shelf.front();
  x.sig = {.kind = detail::op_kind::shrink};
  x.home = &l;
  l.shrinking = &x;
  if (l.shelved) {
    parent.shelf.erase(parent.shelf.begin());
  } else {
    peer_set present;
    for (const int peer : l.ranks->peers()) {
      present[static_cast<std::size_t>(peer)] = !is_absent(l, peer);
    }
    if (!l.survivors) l.survivors = std::make_unique<roll_call>(rank_, size());
    l.survivors->begin(present);
    if (!l.given_up) send_vote(l);
  }
  advance_shrink(l);
  return l;
}

bool node::may_be_decided(const lane& l) noexcept {
  return l.survivors->committed() && !l.given_up && l.survivors->excluded_by() < 0;
}

void node::put_away_shrink(lane& parent, lane& l) {
  // The member that gave up may have died before it told all, and leaving alone would read as
  // absence.
  if (l.given_up) notify_all(l, {.type = frame_type::broken}, encoded(l.given_up));
  if (!may_be_decided(l)) return leave(l);
  l.shelved = true;
  parent.shelf.insert(std::ranges::upper_bound(parent.shelf, l.name, {}, &lane::name), &l);
}

void node::send_vote(lane& l) {
  const roll_call::vote& own = l.survivors->own();
  notify_all(l, {.type = frame_type::vote, .detail = static_cast<std::uint8_t>(own.decided)},
             {reinterpret_cast<const char*>(&own.members), sizeof own.members});
}

bool node::on_vote(lane& l, int peer, const header& head, const std::byte* payload) {
  roll_call::vote v{.members = {}, .decided = head.detail != 0};
  if (l.id.kind != lane_kind::shrink || head.length != sizeof v.members) return false;
  if (!l.forming || l.left) return true;
  std::memcpy(static_cast<void*>(&v.members), payload, sizeof v.members);
  if (!l.survivors) l.survivors = std::make_unique<roll_call>(rank_, size());
  if (!l.survivors->hear(peer, v)) return false;
  advance_shrink(l);
  return true;
}

/// `broken` from a peer that has decided is about the new group, and no reason not to join it.
void node::note_dissent(lane& l, int peer, const error& cause) {
  if (l.id.kind != lane_kind::shrink || !l.forming || l.given_up) return;
  if (l.survivors && l.survivors->has_decided(peer)) return;
  l.given_up = cause;
  advance_shrink(l);
}

void node::advance_shrink(lane& l) {
  if (l.shrinking == nullptr) return;
  exchange& x = *l.shrinking;
  roll_call& votes = *l.survivors;
  if (l.given_up) return abandon(x, l.given_up, false);
  if (votes.excluded_by() >= 0) {
    const int other = l.ranks->rank_of(votes.excluded_by());
    const std::string message = fmt::format(
        "rank {} was left out by rank {}, as a link to it has failed", l.ranks->rank(), other);
    return abandon(x, error(errc::peer_lost, message, {l.ranks->rank()}), false);
  }

  peer_set absent;
  for (const int peer : l.ranks->peers()) {
    absent[static_cast<std::size_t>(peer)] = is_absent(l, peer);
  }
  while (votes.advance(absent)) send_vote(l);
  if (!votes.own().decided) return;

  std::vector<int> peers = l.ranks->peers();
  std::erase_if(peers, [&](int peer) { return !votes.counts(peer); });
  l.survivors.reset();
  finish(x);
  make_ready(x);
  narrow(l, std::move(peers));
}

}  // namespace convene::mesh
