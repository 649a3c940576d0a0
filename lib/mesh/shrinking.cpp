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
error exclusion_from(const group& ranks, const vote& own, const link_state& links) {
  std::vector<int> unreached;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const auto peer = static_cast<std::size_t>(ranks.peer_of(rank));
    if (!links.linked[peer] && !links.gone[peer]) unreached.push_back(rank);
  }
  if (own.decided && own.has_quorum) {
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

/// A member that has gone on from the parent takes no part in a later shrink of it. To take it for
/// gone would give the rest a quorum of their own.
error rival_group(const lane& l) {
  const peer_set& moved_on = l.shrink->parent->shrinks->moved_on;
  if (!l.shrink->votes.needs_quorum() || moved_on.none()) return {};
  for (int rank = 0; rank < l.ranks->size(); ++rank) {
    const int peer = l.ranks->peer_of(rank);
    if (!moved_on[static_cast<std::size_t>(peer)] || l.of(peer).opened) continue;
    return error(
        errc::no_quorum,
        fmt::format("rank {} has no quorum: rank {} has gone on in a group that an earlier "
                    "shrink made",
                    l.ranks->rank(), rank),
        {rank});
  }
  return {};
}

/// Why this rank may not go on from `l`, or from the lanes and the group that hold it.
error exclusion_above(const lane& l) {
  if (l.shrinks && l.shrinks->exclusion) return l.shrinks->exclusion;
  return l.id.kind == lane_kind::plain && l.parent != nullptr ? exclusion_above(*l.parent)
                                                              : error();
}

std::shared_ptr<ancestry> descend_from(std::shared_ptr<ancestry>& parent) {
  if (!parent) parent = std::make_shared<ancestry>();
  // Groups that have been left are passed over, or the chain would grow with every shrink.
  while (parent->parent.use_count() == 1) parent->parent = parent->parent->parent;
  return std::make_shared<ancestry>(ancestry{parent});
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
  ++l.shrink->number.attempt;
  if (!l.shrink->failure) announce_shrink(*l.shrink);
  advance_shrink(l);
  return l;
}

lane& node::open_shrink(lane& parent, bool needs_quorum) {
  const lane_id id{.kind = lane_kind::shrink};
  const error exclusion = exclusion_above(parent);
  lane& l = exclusion ? make_orphan(parent, id, exclusion) : open(parent, id);
  if (!l.shrink) l.shrink = std::make_unique<shrink_state>(rank_, size());
  shrink_state& s = *l.shrink;
  s.parent = &parent;
  s.number.shrink = parent.shrinks->own.shrink + 1;
  parent.shrinks->unfinished.push_back(&l);
  if (l.orphaned) {
    s.failure = l.sealed;
  } else {
    s.votes.begin(l.ranks->peers(), needs_quorum, l.name_by(rank_), links_in(l));
    send_vote(l);
  }
  return l;
}

/// The notice ends the other members' watches, with the loss that this rank is reacting to, since
/// they may not have seen it yet.
void node::announce_shrink(shrink_state& s) {
  lane& parent = *s.parent;
  error cause = parent.ends_watches() ? parent.why_watches_end() : parent.known_loss();
  parent.shrinks->own = std::max(parent.shrinks->own, s.number);
  if (const int rank = parent.ranks->rank(); !cause)
    cause = error(errc::aborted, fmt::format("rank {} has called shrink", rank), {rank});
  notify_all(
      parent,
      {.type = frame_type::shrinking, .sequence = s.number.shrink, .number = s.number.attempt},
      encoded(cause));
}

void node::put_away_shrink(lane& l) {
  shrink_state& s = *l.shrink;
  s.is_shelved = !s.failure;
  if (s.is_shelved) return;
  // The others will leave the parent, and a later call would then take them for gone.
  lane& parent = *s.parent;
  if (!std::exchange(parent.shrinks->exclusion, s.failure) && !parent.orphaned)
    notify_all(parent, {.type = frame_type::excluded});
  std::erase(parent.shrinks->unfinished, &l);
  leave(l);
  for (lane* other : std::vector(parent.shrinks->unfinished)) advance_shrink(*other);
}

void node::on_shrink_notice(lane& parent, int peer, const header& head, const error& cause) {
  if (parent.left) return;
  shrink_calls& calls = calls_on(parent);
  if (head.type != frame_type::shrinking) {
    (head.type == frame_type::excluded ? calls.excluded : calls.moved_on)
        .set(static_cast<std::size_t>(peer));
    for (lane* l : std::vector(calls.unfinished)) advance_shrink(*l);
  } else if (const call_number theirs{head.sequence, head.number}; theirs > calls.others) {
    calls.others = theirs;
    calls.others_cause = cause;
    if (!parent.watchers.empty()) begin_sweep(parent);
  }
}

bool node::on_shrink_frame(lane& l, int peer, const header& head, const std::byte* payload,
                           const error& cause) {
  if (l.id.kind != lane_kind::shrink) return false;
  if (!l.forming || l.left) return true;
  if (!l.shrink) l.shrink = std::make_unique<shrink_state>(rank_, size());
  if (head.type == frame_type::vote) {
    const auto v = parse_vote({reinterpret_cast<const char*>(payload), head.length}, size());
    if (!v || !l.shrink->votes.hear(peer, *v)) return false;
  } else if (head.number > l.shrink->attempts_given_up) {
    l.shrink->attempts_given_up = head.number;
    l.shrink->why_given_up = cause;
  }
  advance_shrink(l);
  return true;
}

link_state node::links_in(const lane& l) const {
  const peer_set& excluded = l.shrink->parent->shrinks->excluded;
  link_state links{.linked = {}, .gone = {}, .suspects = suspects_};
  for (const int peer : l.ranks->peers()) {
    const auto index = static_cast<std::size_t>(peer);
    const bool has_left = l.of(peer).left || excluded[index];
    links.linked[index] = !has_left && !of(peer).gone;
    links.gone[index] = has_left || of(peer).has_ended;
  }
  return links;
}

void node::send_vote(lane& l) {
  const std::string payload = encode(l.shrink->votes.own(), size());
  const peer_set& excluded = l.shrink->parent->shrinks->excluded;
  for (const int peer : l.ranks->peers()) {
    if (peer != rank_ && !excluded[static_cast<std::size_t>(peer)])
      notify(peer, {.type = frame_type::vote, .lane = l.name}, payload);
  }
}

void node::advance_shrink(lane& l) {
  if (!l.shrink || l.shrink->call == nullptr) return;
  shrink_state& s = *l.shrink;
  if (!s.failure) s.failure = exclusion_above(*s.parent);
  if (s.failure) return abandon(*s.call, s.failure, true);
  if (s.attempts_given_up >= s.number.attempt && !s.votes.has_heard_decision())
    return abandon(*s.call, s.why_given_up, false);
  s.failure = rival_group(l);
  if (s.failure) return abandon(*s.call, s.failure, false);

  const link_state links = links_in(l);
  while (s.votes.advance(links)) send_vote(l);
  const vote& own = s.votes.own();
  if (own.decided && own.proposal[static_cast<std::size_t>(rank_)]) return conclude_shrink(l);
  if (!own.decided && !s.votes.is_hopeless()) return;
  s.failure = exclusion_from(*l.ranks, own, links);
  abandon(*s.call, s.failure, false);
}

void node::conclude_shrink(lane& l) {
  shrink_state& s = *l.shrink;
  lane& parent = *s.parent;
  const vote& decision = s.votes.own();
  std::vector<int> peers = l.ranks->peers();
  std::erase_if(peers,
                [&](int peer) { return !decision.proposal[static_cast<std::size_t>(peer)]; });
  l.agreed_name = decision.accepted_name;
  l.lineage = descend_from(parent.lineage);
  // A member whose call has failed may yet call again for this group, and needs nobody for that.
  parent.shrinks->own = std::max(parent.shrinks->own, call_number{s.number.shrink, lane::endless});
  std::erase(parent.shrinks->unfinished, &l);
  exchange& x = *s.call;
  finish(x);
  make_ready(x);
  l.shrink.reset();
  narrow(l, std::move(peers));
}

}  // namespace convene::mesh
