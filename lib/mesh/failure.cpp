// The node's handling of what goes wrong, here or on another rank.

#include "core/failure.hpp"

#include <algorithm>

#include "mesh/node.hpp"

namespace convene::mesh {
namespace {

using phase = transfer::phase;
using pledge = exchange::pledge;

bool is_last_frame(const transfer& send) noexcept {
  return send.head.type != frame_type::offer && send.moved + send.head.length == send.size;
}

}  // namespace

void node::fail(exchange& x, const error& cause) {
  if (x.home == nullptr) return;
  if (x.point_to_point() && !x.transfers.empty()) {
    transfer& t = x.transfers.front();
    // A frame that has begun must be finished, and then its receive will succeed. So has one that
    // has given back its loan.
    if ((of(t.peer).out.has_begun(t) && is_last_frame(t)) || !recall(t)) {
      withdraw(t, cause, false);
      rely_on_queued(t.peer);
      complete(t);
      return;
    }
  }
  lane& l = *x.home;
  abandon(x, cause, true);
  if (x.point_to_point()) bound_notices(l, x.peer);
  if (!x.collective()) return;
  for (const int peer : l.ranks->peers()) bound_notices(l, peer);
}

/// `tell`: the other ranks would not otherwise learn of it.
void node::abandon(exchange& x, const error& cause, bool tell) {
  lane& l = *x.home;
  x.failure = cause;
  const bool bound = x.bond == pledge::binding || x.bond == pledge::committed;
  while (!x.transfers.empty())
    withdraw(x.transfers.front(), x.failure, bound || (tell && x.point_to_point()));
  finish(x);
  make_ready(x);
  if (x.point_to_point()) {
    l.tidy(x.peer, x.sequence);
  } else if (tell && x.collective()) {
    tell_failed(l, x.sequence, x.sequence + 1, x.failure);
  } else if (tell && x.sig.kind == detail::op_kind::shrink && x.failure != errc::closed) {
    // A rank that is leaving lets the others go on instead.
    notify_all(l, {.type = frame_type::shrink_failed, .number = l.shrink->number.attempt},
               encoded(x.failure));
  }
  if (x.bond == pledge::committed) break_commitment(l, x.failure);
}

void node::withdraw(transfer& t, const error& cause, bool tell) {
  if (t.state == phase::granted || t.state == phase::borrowing || t.state == phase::heard) {
    of(t.peer).receiving.erase(t.head.number);
    if (tell && t.owner->point_to_point())
      notify(t.peer, {.type = frame_type::refuse, .number = t.head.number}, encoded(cause));
  } else if (t.state != phase::posted) {
    withdraw_send(t, cause, tell);
  }
  t.state = phase::idle;
  unlink<in_queue>(t);
  unlink<in_owner>(t);
}

void node::withdraw_send(transfer& t, const error& cause, bool tell) {
  peer_state& p = of(t.peer);
  recall(t);
  if (p.out.has_begun(t)) {
    p.out.replace(t, t.head, {reinterpret_cast<const char*>(t.payload), t.head.length});
  } else if (t.state == phase::queued) {
    // The peer has seen nothing of it.
    if (t.head.type == frame_type::message) p.credit += charge_for(t.head.length);
    header stand_in = t.head;
    stand_in.type = frame_type::withdrawn;
    stand_in.detail = 0;
    if (tell && !p.gone && t.owner->point_to_point()) p.out.replace(t, stand_in, encoded(cause));
    return;
  }
  if (t.head.type != frame_type::offer && t.head.type != frame_type::data) return;
  p.sending.erase(t.head.number);
  if (tell) notify(t.peer, {.type = frame_type::revoke, .number = t.head.number}, encoded(cause));
}

void node::fail_collectives(lane& l, std::uint64_t first, std::uint64_t end, const error& cause,
                            bool tell) {
  const std::uint64_t next = std::max(first, l.first_live());
  if (next < std::min(end, l.started)) {
    l.failing.push_back({next, std::min(end, l.started), next, cause, tell});
    begin_sweep(l);
  }
  forget_early(l, first, end);
}

void node::forget_early(lane& l, std::uint64_t first, std::uint64_t end) {
  for (auto it = l.early.lower_bound(first);
       it != l.early.end() && (it->first < end || end == lane::endless);) {
    discard_all(it->second);
    it = l.early.erase(it);
  }
}

void node::tell_failed(lane& l, std::uint64_t first, std::uint64_t end, const error& cause) {
  // The code alone proves nothing: a plan, a hook or a backend may pass on another group's loss.
  const std::uint8_t is_loss =
      l.known_loss() && (cause == errc::peer_lost || cause.message() == l.known_loss().message())
          ? 1
          : 0;
  notify_all(
      l, {.type = frame_type::failed, .detail = is_loss, .sequence = first, .number = end - first},
      encoded(cause));
}

/// Every member passes it on, in case the first dies before it has told them all.
void node::tell_broken(const lane& l) {
  if (!l.active()) return;
  notify_all(l, {.type = frame_type::broken, .detail = static_cast<std::uint8_t>(l.sealed ? 1 : 0)},
             encoded(l.sealed ? l.sealed : l.broken));
}

void node::break_lane(lane& l, const error& cause, bool tell) {
  if (l.broken) return;
  l.broken = cause;
  if (tell) tell_broken(l);  // Before any tie is revoked, so that a peer's errors give one cause.
  fail_collectives(l, 0, lane::endless, l.broken, false);
  l.doomed.clear();
  sweep_operations(l);
}

/// One notice stands for the lanes beneath too, if this rank can still send it.
void node::seal(lane& l, const error& cause, bool tell) {
  if (l.sealed) return;
  l.sealed = cause;
  aborted_group_ |= &l.root() == &l;
  if (tell) tell_broken(l);
  break_lane(l, cause, false);
  while (!l.committed.empty()) abandon(l.committed.front(), l.sealed, false);
  l.children_tell = tell && !l.active();
  sweep_children(l);
}

void node::abort(lane& l, const error& cause) {
  bring_up_to_date(l);
  const error& loss = l.known_loss();
  if (loss && cause == errc::aborted) {
    seal(l, error(cause.code(), fmt::format("{}, after {}", cause.message(), loss.message()),
                  {cause.ranks().begin(), cause.ranks().end()}));
  } else {
    seal(l, cause);
  }
  tidy_lanes();
}

/// `x` needs an absent peer. If that peer started this collective and then left, the collective has
/// failed somewhere, and the notice that says why is on its way.
void node::strand(exchange& x, int peer) {
  if (x.point_to_point() || !x.home->of(peer).left) abandon(x, absence(*x.home, peer), true);
}

bool node::on_notice(int peer, const header& head, const std::byte* payload, const error& cause) {
  if (head.type == frame_type::revoke || head.type == frame_type::refuse) {
    on_given_up(peer, head, cause);
    return true;
  }
  if (head.type > frame_type::leave || head.lane > of(peer).last_name) return false;
  lane* const home = named_by(peer, head.lane);
  if (home == nullptr) return true;

  lane& l = *home;
  if (l.opened()) bring_up_to_date(l);  // So that the first cause stands.
  lane::member& sender = l.of(peer);
  if (head.type == frame_type::vote || head.type == frame_type::shrink_failed)
    return on_shrink_frame(l, peer, head, payload, cause);
  if (head.type == frame_type::progress) {
    sender.started = std::max(sender.started, head.sequence);
  } else if (head.type == frame_type::shrinking || head.type == frame_type::excluded) {
    on_shrink_notice(l, peer, head, cause);
  } else if (head.type == frame_type::leave) {
    if (head.detail != 0) on_shrink_notice(l, peer, head, cause);
    on_leave(l, peer, head.sequence);
  } else if (head.type == frame_type::broken) {
    head.detail != 0 ? seal(l, cause) : break_lane(l, cause);
    if (!l.opened()) {
      l.kept = record(of(peer).records,
                      record::weight_of_lane(size()) + record::weight_with(l.broken) - 1);
    }
  } else if (!l.left && !l.broken) {
    const std::uint64_t end = head.sequence + head.number;
    if (end < head.sequence) return false;
    sender.started = std::max(sender.started, end);
    if (head.detail != 0) l.hear_of_loss(cause);
    l.doomed.add(std::max(head.sequence, l.started), end, cause, of(peer).records);
    fail_collectives(l, head.sequence, end, cause, false);
  }
  return true;
}

void node::on_given_up(int peer, const header& head, const error& cause) {
  peer_state& p = of(peer);
  auto& tickets = head.type == frame_type::refuse ? p.sending : p.receiving;
  if (const auto t = tickets.find(head.number); t != tickets.end()) {
    exchange& x = *t->second->owner;
    if (x.bond == pledge::committed && t->second->stamp == 0) x.bond = pledge::released;
    abandon(x, cause, false);
  } else if (const auto offer = p.offers.find(head.number);
             offer != p.offers.end() && head.type == frame_type::revoke) {
    offer->second->withdrawn = cause;
    offer->second->kept = record(p.records, record::weight_with(cause));
  }
}

}  // namespace convene::mesh
