// The node's part in a shrink: it matches the members' calls, and carries the `consensus`'s votes.

#include <algorithm>

#include "core/failure.hpp"
#include "mesh/node.hpp"

namespace convene::mesh {
namespace {

shrink_calls& calls_on(lane& l) {
  if (!l.shrinks) l.shrinks = std::make_unique<shrink_calls>();
  return *l.shrinks;
}

/// Why this rank does not go on.
error exclusion_from(const group& ranks, const consensus& votes, const link_state& links) {
  const bool is_decided = votes.own().decided;
  std::vector<int> unreached;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const auto peer = static_cast<std::size_t>(ranks.peer_of(rank));
    if (!links.linked[peer] && !links.gone[peer]) unreached.push_back(rank);
  }
  if (is_decided && votes.has_quorum()) {
    return error(errc::peer_lost,
                 fmt::format("rank {} was left out, as a link between it and another member has "
                             "failed, and the others have gone on",
                             ranks.rank()),
                 {ranks.rank()});
  }
  return error(
      errc::no_quorum,
      fmt::format("rank {} has no quorum: too few members have links to it and to each "
                  "other{}{}",
                  ranks.rank(), unreached.empty() ? "" : ", and it cannot tell what has become of ",
                  unreached.empty() ? "" : core::name_ranks(unreached)),
      unreached);
}

}  // namespace

lane& node::begin_shrink(exchange& x, lane& parent, bool needs_quorum) {
  shrink_calls& calls = calls_on(parent);
  const auto shelved =
      std::ranges::find_if(calls.unfinished, [](const lane* l) { return l->shrink->is_shelved; });
  lane& l = shelved != calls.unfinished.end() ? **shelved : open_shrink(parent, needs_quorum);
  x.sig = {.kind = detail::op_kind::shrink};
  x.home = &l;
  l.shrink->call = &x;
  l.shrink->is_shelved = false;
  if (!l.shrink->keeps_number && !l.shrink->failure) announce_shrink(*l.shrink);
  advance_shrink(l);
  return l;
}

lane& node::open_shrink(lane& parent, bool needs_quorum) {
  const lane_id id{.kind = lane_kind::shrink};
  const error& exclusion = parent.shrinks->exclusion;
  lane& l = exclusion ? make_orphan(parent, id, exclusion) : open(parent, id);
  if (!l.shrink) l.shrink = std::make_unique<shrink_state>(rank_, size());
  l.shrink->parent = &parent;
  parent.shrinks->unfinished.push_back(&l);
  if (l.orphaned) {
    l.shrink->failure = l.sealed;
  } else {
    l.shrink->votes.begin(l.ranks->peers(), needs_quorum, links_in(l));
    send_vote(l);
  }
  return l;
}

/// Gives the call the next number. The notice ends the other members' watches, with the loss that
/// this rank is reacting to, since they may not have seen it yet.
void node::announce_shrink(shrink_state& s) {
  lane& parent = *s.parent;
  s.number = ++parent.shrinks->own;
  error cause = parent.trouble() ? parent.trouble() : parent.known_loss();
  if (const int rank = parent.ranks->rank(); !cause)
    cause = error(errc::aborted, fmt::format("rank {} has called shrink", rank), {rank});
  notify_all(parent, {.type = frame_type::shrink_begun, .sequence = s.number}, encoded(cause));
}

void node::give_up_shrink(shrink_state& s, const error& cause) {
  s.keeps_number = s.votes.committed() && !s.failure;
  if (s.keeps_number) return;
  notify_all(*s.parent, {.type = frame_type::shrink_failed, .sequence = s.number}, encoded(cause));
}

void node::put_away_shrink(lane& l) {
  shrink_state& s = *l.shrink;
  s.is_shelved = !s.failure;
  if (s.is_shelved) return;
  // The others will leave the parent, and a later call would then take them for gone.
  s.parent->shrinks->exclusion = s.failure;
  std::erase(s.parent->shrinks->unfinished, &l);
  leave(l);
}

void node::on_shrink_call(lane& parent, const header& head, const error& cause) {
  if (parent.left) return;
  shrink_calls& calls = calls_on(parent);
  const bool has_begun = head.type == frame_type::shrink_begun;
  shrink_calls::news& latest = has_begun ? calls.begun : calls.failed;
  if (head.sequence <= latest.number) return;
  latest = {head.sequence, cause};
  if (!has_begun) {
    for (lane* l : std::vector(calls.unfinished)) advance_shrink(*l);
  } else if (!parent.watchers.empty()) {
    begin_sweep(parent);
  }
}

link_state node::links_in(const lane& l) const {
  link_state links{.linked = {}, .gone = {}, .suspects = suspects_};
  for (const int peer : l.ranks->peers()) {
    links.linked[static_cast<std::size_t>(peer)] = !is_absent(l, peer);
    links.gone[static_cast<std::size_t>(peer)] = l.of(peer).left || of(peer).has_ended;
  }
  return links;
}

void node::send_vote(lane& l) {
  notify_all(l, {.type = frame_type::vote}, encode(l.shrink->votes.own(), size()));
}

bool node::on_vote(lane& l, int peer, const header& head, const std::byte* payload) {
  const auto v = parse_vote({reinterpret_cast<const char*>(payload), head.length}, size());
  if (l.id.kind != lane_kind::shrink || !v) return false;
  if (!l.forming || l.left) return true;
  if (!l.shrink) l.shrink = std::make_unique<shrink_state>(rank_, size());
  if (!l.shrink->votes.hear(peer, *v)) return false;
  advance_shrink(l);
  return true;
}

void node::advance_shrink(lane& l) {
  if (!l.shrink || l.shrink->call == nullptr) return;
  shrink_state& s = *l.shrink;
  exchange& x = *s.call;
  if (s.failure) return abandon(x, s.failure, true);
  const shrink_calls::news& failed = s.parent->shrinks->failed;
  // That failure is the one of which the last call has told its caller already.
  if (failed.number >= s.number && std::exchange(s.keeps_number, false)) announce_shrink(s);
  if (failed.number >= s.number) return abandon(x, failed.cause, false);

  const link_state links = links_in(l);
  while (s.votes.advance(links)) send_vote(l);
  const vote& own = s.votes.own();
  if (!own.decided && !s.votes.is_hopeless()) return;
  if (!own.decided || !own.proposal[static_cast<std::size_t>(rank_)]) {
    s.failure = exclusion_from(*l.ranks, s.votes, links);
    return abandon(x, s.failure, false);
  }

  std::vector<int> peers = l.ranks->peers();
  std::erase_if(peers, [&](int peer) { return !own.proposal[static_cast<std::size_t>(peer)]; });
  std::erase(s.parent->shrinks->unfinished, &l);
  finish(x);
  make_ready(x);
  l.shrink.reset();
  narrow(l, std::move(peers));
}

}  // namespace convene::mesh
