#include "mesh/node.hpp"

#include <algorithm>

namespace convene::mesh {
namespace {

using phase = transfer::phase;

// A larger send would be copied twice whenever its receive is late, as a user's often is.
constexpr std::size_t max_unasked_send = std::size_t{64} << 10;

// An operation may send to every peer in one step, and a step must be short.
constexpr std::size_t max_direct_payload = std::size_t{8} << 10;

header address_of(const exchange& x, frame_type type) noexcept {
  return {.type = type, .lane = x.home->name, .sequence = x.sequence, .sig = x.sig};
}

}  // namespace

node::node(int rank, int size, const limits& most, core::pool& memory)
    : rank_(rank),
      size_(size),
      limits_(most),
      pool_(memory),
      peers_(static_cast<std::size_t>(size)) {
  try {
    make_world();
  } catch (...) {
    clear();
    throw;
  }
}

void node::make_world() {
  world_ = &make_lane(nullptr, {});
  world_->ranks = std::make_shared<const group>(group::everyone(rank_, size_));
  world_->name = 0;
  for (int peer = 0; peer < size_; ++peer) {
    of(peer).credit = limits_.bytes;
    learn_name(*world_, peer, 0);
  }
}

node::~node() { clear(); }

/// It goes by the lists that own things, and follows no other pointer.
void node::clear() noexcept {
  while (!dropped_.empty()) outbox::discard(dropped_.front());
  while (!arrivals_.empty()) release(arrivals_.front());
  while (!lines_.empty()) pool_.destroy(lines_.front());
  while (!lanes_.empty()) pool_.destroy(lanes_.front());
  for (peer_state& p : peers_) {
    p.gone = true;
    p.writing = false;
    p.recent = nullptr;
    p.out.clear();
    p.lanes.clear();
    p.sending.clear();
    p.receiving.clear();
    p.lines.clear();
  }
  new_writers_.clear();
  writers_ = 0;
  sweeping_ = behind_ = false;
}

void node::begin_collective(exchange& x, lane& l, const signature& sig, const error& refused) {
  x.sig = sig;
  x.home = &l;
  x.sequence = l.started++;
  x.heard_previous = l.ranks->size() == 1;
  x.told_next = x.heard_previous || x.sent_ahead;
  l.live.push_back(&x);

  const error doomed = l.doomed.take(x.sequence);
  if (refused) {
    abandon(x, refused, !doomed && !l.broken);
  } else if (doomed || l.broken) {
    abandon(x, doomed ? doomed : l.broken, false);
  } else if (l.lost) {
    abandon(x, l.lost, true);
  } else if (x.sequence >= l.closed_from) {
    abandon(x, l.closed, false);
  }
  if (!l.early.empty() && l.early.begin()->first == x.sequence) adopt_early(x, l);
}

void node::begin_point_to_point(exchange& x, lane& l, const signature& sig, int rank,
                                std::uint32_t tag) {
  x.sig = sig;
  x.home = &l;
  x.sequence = tag;
  x.peer = l.ranks->peer_of(rank);
  x.told_next = x.heard_previous = true;
  l.point_to_point.push_back(x);
  if (l.broken) abandon(x, l.broken, false);
}

void node::begin_on_line(exchange& x, line& w, const signature& sig) {
  begin_point_to_point(x, *w.home, sig, w.home->ranks->rank_of(w.peer), 0);
  x.sequence = line::first_tag + w.address;
  x.via = &w;
  // The lane may have been left, and the sweep that ends its lines be still to come.
  if (x.home != nullptr && x.home->left) abandon(x, x.home->why_unusable(), false);
}

void node::watch(exchange& x, lane& l) {
  x.sig = {.kind = detail::op_kind::failed};
  x.home = &l;
  if (!l.ends_watches()) return l.watchers.push_back(x);
  finish(x);
  make_ready(x);
}

bool node::write_now(peer_state& p, const header& head, const std::byte* payload) noexcept {
  if (head.length > max_direct_payload || !p.can_write_now(head.length)) return false;
  p.rings->out.push(&head, {payload, head.length});
  used_rings_ = true;
  return true;
}

void node::track(exchange& x, transfer& t, int peer, std::size_t size, phase state) {
  t.owner = &x;
  t.peer = peer;
  t.size = size;
  t.moved = 0;
  t.state = state;
  x.transfers.push_back(t);
}

void node::make_offer(const exchange& x, transfer& t, peer_state& p) noexcept {
  t.head = address_of(x, frame_type::offer);
  t.head.length = sizeof t.size;
  t.head.number = ++p.last_ticket;
  t.payload = reinterpret_cast<const std::byte*>(&t.size);
}

void node::send(exchange& x, transfer& t, int rank, std::span<const std::byte> data) {
  t.rank = rank;
  if (x.home == nullptr || x.sent_ahead) return;
  const int peer = x.home->ranks->peer_of(rank);
  peer_state& p = of(peer);
  if (is_absent(*x.home, peer)) {
    track(x, t, peer, data.size(), phase::posted);
    return strand(x, peer);
  }
  x.told_next = x.told_next || peer == x.home->ranks->next();
  const std::size_t limit =
      x.point_to_point() ? std::min(p.max_payload, max_unasked_send) : p.max_payload;
  traffic_.count_sent(data.size());
  if (lend(p, x, data)) {
    make_offer(x, t, p);
    t.head.detail = 1;
  } else if (data.size() <= limit && charge_for(data.size()) <= p.credit) {
    p.credit -= charge_for(data.size());
    t.head = address_of(x, frame_type::message);
    t.head.length = static_cast<std::uint32_t>(data.size());
    t.payload = data.data();
    if (write_now(p, t.head, t.payload)) {
      if (x.point_to_point()) {
        finish(x);
        make_ready(x);
      }
      return;
    }
  } else {
    make_offer(x, t, p);
  }
  track(x, t, peer, data.size(), phase::queued);
  t.source = data.data();
  if (t.head.type == frame_type::offer && write_now(p, t.head, t.payload)) return frame_sent(t);
  p.out.push(t);
  want_write(peer);
}

void node::receive(exchange& x, transfer& t, int rank, std::span<std::byte> data, consumer* sink) {
  t.target = data.data();
  t.sink = sink;
  expect(x, t, rank, data.size());
}

void node::expect(exchange& x, transfer& t, int rank, std::size_t size) {
  t.rank = rank;
  if (x.home == nullptr) return;
  lane& l = *x.home;
  const int peer = l.ranks->peer_of(rank);
  track(x, t, peer, size, phase::posted);

  inbox& box = x.via != nullptr     ? x.via->messages
               : x.point_to_point() ? l.tags[lane::tag_key(peer, x.sequence)]
                                    : x.messages;
  const auto waiting = std::find_if(box.arrived.begin(), box.arrived.end(),
                                    [peer](const arrival& a) { return a.peer == peer; });
  if (waiting != box.arrived.end()) {
    match_arrival(t, *waiting);
    if (x.point_to_point()) l.tidy(peer, x.sequence);
    return;
  }
  box.posted.push_back(t);
  if (is_absent(l, peer)) strand(x, peer);
}

void node::close_ring(exchange& x) {
  if (x.home == nullptr || std::exchange(x.told_next, true)) return;
  const int next = x.home->ranks->next();
  if (is_absent(*x.home, next)) return;
  traffic_.count_sent(0);
  x.own.head = address_of(x, frame_type::check);
  if (write_now(of(next), x.own.head, nullptr)) return;
  track(x, x.own, next, 0, phase::queued);
  of(next).out.push(x.own);
  want_write(next);
}

void node::probe(exchange& x) {
  if (x.home == nullptr || !x.collective()) return;
  for (const int peer : x.home->ranks->peers()) {
    // Probes would only pile up behind frames that a peer is not taking.
    if (peer != rank_ && x.home->of(peer).started <= x.sequence && of(peer).out.empty()) {
      notify(peer, address_of(x, frame_type::probe));
    }
  }
}

std::vector<int> node::awaited(exchange& x) const {
  const lane& l = *x.home;
  std::vector<int> ranks;
  const auto add = [&](int peer) { ranks.push_back(l.ranks->rank_of(peer)); };
  if (x.point_to_point() && x.own.stamp == 0) add(x.peer);
  const peer_set voters = l.shrink && l.shrink->call == &x ? links_in(l).linked : peer_set();
  for (const int peer : l.ranks->peers()) {
    if (x.collective() ? peer != rank_ && l.of(peer).started <= x.sequence
                       : voters[static_cast<std::size_t>(peer)] && l.shrink->votes.awaits(peer)) {
      add(peer);
    }
  }
  if (!ranks.empty() || !x.collective()) return ranks;
  if (x.has_ties()) {
    ranks = awaited_ties(x);
  } else {
    for (const transfer& t : x.transfers) add(t.peer);
    if (!x.heard_previous) add(l.ranks->previous());
  }
  std::sort(ranks.begin(), ranks.end());
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

void node::finish(exchange& x) {
  if (x.home == nullptr) return;
  lane& l = *std::exchange(x.home, nullptr);
  if (x.has_queued && !x.failure) {
    for (const int peer :
         x.collective() ? std::span(l.ranks->peers()) : std::span<const int>(&x.peer, 1))
      rely_on_written(peer);
  }
  if (!x.collective() || x.bond >= exchange::pledge::committed) {
    if (l.shrink && l.shrink->call == &x) l.shrink->call = nullptr;
    unlink<in_owner>(x);
    return;
  }
  if (!x.messages.arrived.empty()) discard_all(x.messages.arrived);
  l.live[x.sequence - l.first_live()] = nullptr;
  while (!l.live.empty() && l.live.front() == nullptr) l.live.pop_front();
}

void node::complete(transfer& t) {
  t.state = phase::idle;
  unlink<in_owner>(t);
  make_ready(*t.owner);
  // Nothing that happens from now on may fail a send or receive that has succeeded.
  if (t.owner->point_to_point()) finish(*t.owner);
}

void node::want_write(int peer) {
  if (std::exchange(of(peer).writing, true)) return;
  new_writers_.push_back(peer);
  ++writers_;
}

void node::notify(int peer, header head, std::string_view payload) {
  peer_state& p = of(peer);
  head.length = static_cast<std::uint32_t>(payload.size());
  if (p.gone || write_now(p, head, reinterpret_cast<const std::byte*>(payload.data()))) return;
  p.out.push_notice(head, std::string(payload));
  want_write(peer);
}

/// Also to members that have left, who may still hold lanes of `l`.
void node::notify_all(const lane& l, header head, std::string_view payload) {
  head.lane = l.name;
  if (l.name == lane::nameless) return;
  for (const int peer : l.ranks->peers()) {
    if (peer != rank_) notify(peer, head, payload);
  }
}

bool node::has_output() const noexcept {
  return has_writers() && std::any_of(peers_.begin(), peers_.end(),
                                      [](const peer_state& p) { return !p.out.empty(); });
}

notice_mark node::mark_notices(const group& ranks) const {
  notice_mark mark;
  for (const int peer : ranks.peers()) {
    const outbox& out = of(peer).out;
    if (out.notices_gone() < out.notices_queued()) mark.emplace_back(peer, out.notices_queued());
  }
  return mark;
}

bool node::has_sent(const notice_mark& mark) const noexcept {
  return std::ranges::all_of(mark, [this](const auto& entry) {
    return of(entry.first).out.notices_gone() >= entry.second;
  });
}

std::size_t node::outgoing(int peer, std::span<link::frame> frames, std::size_t bytes) {
  peer_state& p = of(peer);
  if (!p.out.empty()) return p.out.gather(frames, bytes);
  if (std::exchange(p.writing, false)) --writers_;
  return 0;
}

void node::written(int peer, std::size_t bytes) {
  of(peer).out.consume(bytes, [this](transfer& t) { frame_sent(t); });
  if (!of(peer).flush_watches.empty()) end_flush_watches(of(peer));
  if (of(peer).relies_on_outbox) rely_on_queued(peer);
}

void node::frame_sent(transfer& t) {
  peer_state& p = of(t.peer);
  t.owner->has_queued |= p.rings == nullptr;
  if (t.head.type == frame_type::offer) {
    t.state = phase::offered;
    // A collective hears from a peer on the peer's own tie.
    if (!t.owner->has_ties() || t.owner->point_to_point()) p.sending.emplace(t.head.number, &t);
    return;
  }
  t.moved += t.head.length;
  if (t.moved < t.size) {
    p.out.push_data(t, p.max_payload);
    return;
  }
  if (t.state == phase::streaming) p.sending.erase(t.head.number);
  complete(t);
}

}  // namespace convene::mesh
