// The node's handling of what goes wrong, here or on another rank.

#include "core/failure.hpp"

#include <algorithm>

#include "core/codec.hpp"
#include "mesh/node.hpp"

namespace convene::mesh {
namespace {

using phase = transfer::phase;

constexpr int any_peer = -1;

bool is_last_frame(const transfer& send) noexcept {
  return send.head.type != frame_type::offer && send.moved + send.head.length == send.size;
}

}  // namespace

void node::fail(exchange& x, const error& cause) {
  if (x.home == nullptr) return;
  if (x.point_to_point() && !x.transfers.empty()) {
    transfer& t = x.transfers.front();
    if (of(t.peer).out.has_begun(t) && is_last_frame(t)) {
      // The frame must be finished, and then its receive will succeed.
      withdraw(t, cause, false);
      complete(t);
      return;
    }
  }
  abandon(x, cause, true);
}

/// `tell`: the other ranks would not otherwise learn of it.
void node::abandon(exchange& x, const error& cause, bool tell) {
  lane& l = *x.home;
  x.failure = cause;
  while (!x.transfers.empty()) withdraw(x.transfers.front(), x.failure, tell && x.point_to_point());
  finish(x);
  make_ready(x);
  if (x.point_to_point()) {
    l.tidy(x.peer, x.sequence);
  } else if (tell) {
    notify_members(l,
                   {.type = frame_type::failed, .lane = l.key, .sequence = x.sequence, .number = 1},
                   x.failure);
  }
}

void node::withdraw(transfer& t, const error& cause, bool tell) {
  if (t.state == phase::granted) {
    of(t.peer).receiving.erase(t.head.number);
    if (tell) notify(t.peer, {.type = frame_type::refuse, .number = t.head.number}, cause);
  } else if (t.state != phase::posted) {
    withdraw_send(t, cause, tell);
  }
  t.state = phase::idle;
  unlink<in_queue>(t);
  unlink<in_owner>(t);
}

void node::withdraw_send(transfer& t, const error& cause, bool tell) {
  peer_state& p = of(t.peer);
  if (p.out.has_begun(t)) {
    p.out.replace(t, t.head, {reinterpret_cast<const char*>(t.payload), t.head.length});
  } else if (t.state == phase::queued) {
    // The peer has seen nothing of it.
    if (t.head.type == frame_type::message) p.credit += charge_for(t.head.length);
    header stand_in = t.head;
    stand_in.type = frame_type::withdrawn;
    if (tell && !p.gone) p.out.replace(t, stand_in, core::encoder().put(cause).bytes());
    return;
  }
  if (t.head.type != frame_type::offer && t.head.type != frame_type::data) return;
  p.sending.erase(t.head.number);
  if (tell) notify(t.peer, {.type = frame_type::revoke, .number = t.head.number}, cause);
}

void node::fail_collectives(lane& l, std::uint64_t first, std::uint64_t end, const error& cause,
                            bool tell) {
  for (std::uint64_t s = std::max(first, l.first_live()); s < std::min(end, l.started); ++s) {
    // One notice for each run, since there may be very many.
    const std::uint64_t run = s;
    for (; s < end && l.find(s) != nullptr; ++s) abandon(*l.find(s), cause, false);
    if (tell && s > run) {
      notify_members(
          l, {.type = frame_type::failed, .lane = l.key, .sequence = run, .number = s - run},
          cause);
    }
  }
  for (auto it = l.early.lower_bound(first); it != l.early.end() && it->first < end;) {
    discard_all(it->second);
    it = l.early.erase(it);
  }
}

void node::fail_point_to_point(lane& l, int peer, const error& cause) {
  for (auto it = l.point_to_point.begin(); it != l.point_to_point.end();) {
    exchange& x = *it++;
    if (peer == any_peer || x.peer == peer) abandon(x, cause, false);
  }
}

void node::break_lane(lane& l, const error& cause, bool tell) {
  if (l.broken) return;
  l.broken = cause;
  fail_collectives(l, 0, lane::endless, cause, false);
  fail_point_to_point(l, any_peer, cause);
  forget_arrivals(l);
  if (tell) notify_members(l, {.type = frame_type::broken, .lane = l.key}, cause);
}

void node::forget_arrivals(lane& l) {
  for (auto& entry : l.early) discard_all(entry.second);
  for (auto& entry : l.tags) discard_all(entry.second.arrived);
  l.early.clear();
  l.tags.clear();
}

void node::release_if_deserted(lane& l) {
  if (!l.left) return;
  for (int peer = 0; peer < size(); ++peer) {
    if (!is_absent(l, peer)) return;
  }
  last_lane_ = nullptr;
  lanes_.erase(std::uint64_t{l.key});
}

/// Why nothing more can be exchanged with `peer`.
error node::absence(lane& l, int peer) {
  if (!l.of(peer).left) return of(peer).gone;
  return error(errc::closed, fmt::format("rank {} has left", peer), {peer});
}

/// `x` needs an absent peer. If that peer started this collective and then left, the collective has
/// failed somewhere, and the notice that says why is on its way.
void node::strand(exchange& x, int peer) {
  if (x.point_to_point() || !x.home->of(peer).left) abandon(x, absence(*x.home, peer), true);
}

bool node::on_notice(int peer, const header& head, const error& cause) {
  if (head.type == frame_type::revoke || head.type == frame_type::refuse) {
    on_given_up(peer, head, cause);
    return true;
  }
  if (head.type > frame_type::leave) return false;
  // An answer to a probe can follow its sender's `leave`, and must not bring the lane back.
  if (head.type == frame_type::progress && !lanes_.contains(head.lane)) return true;

  lane& l = open(head.lane);
  lane::member& sender = l.of(peer);
  if (head.type == frame_type::progress) {
    sender.started = std::max(sender.started, head.sequence);
  } else if (sender.left) {
    return false;
  } else if (head.type == frame_type::leave) {
    on_leave(l, peer, head.sequence);
  } else if (head.type == frame_type::broken) {
    break_lane(l, cause, false);
  } else if (!l.left) {
    const std::uint64_t end = head.sequence + head.number;
    sender.started = std::max(sender.started, end);
    l.doomed.add(std::max(head.sequence, l.started), end, cause);
    fail_collectives(l, head.sequence, end, cause, false);
  }
  return true;
}

void node::on_given_up(int peer, const header& head, const error& cause) {
  peer_state& p = of(peer);
  auto& tickets = head.type == frame_type::refuse ? p.sending : p.receiving;
  if (const auto t = tickets.find(head.number); t != tickets.end()) {
    abandon(*t->second->owner, cause, false);
  } else if (const auto offer = p.offers.find(head.number);
             offer != p.offers.end() && head.type == frame_type::revoke) {
    offer->second->withdrawn = cause;
  }
}

void node::on_leave(lane& l, int peer, std::uint64_t started) {
  l.of(peer) = {.started = started, .left = true};
  const error cause = absence(l, peer);
  if (started < l.closed_from) {
    l.closed_from = started;
    l.closed = cause;
    fail_collectives(l, started, lane::endless, cause, false);
  }
  fail_point_to_point(l, peer, cause);
  release_if_deserted(l);
}

void node::disconnected(int peer, std::string_view why) {
  peer_state& p = of(peer);
  if (p.gone) return;
  p.gone = error(errc::peer_lost, fmt::format("rank {} was lost: {}", peer, why), {peer});
  for (auto it = lanes_.begin(); it != lanes_.end();) {
    lane& l = (it++)->second;
    if (!l.of(peer).left) {
      if (!l.lost) l.lost = p.gone;
      fail_collectives(l, 0, lane::endless, p.gone, true);
      fail_point_to_point(l, peer, p.gone);
    }
    release_if_deserted(l);
  }
  p.out.clear();
}

}  // namespace convene::mesh
