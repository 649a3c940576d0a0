#include "mesh/node.hpp"

#include <algorithm>

#include "core/codec.hpp"

namespace convene::mesh {
namespace {

using phase = transfer::phase;

// A larger send would be copied twice whenever its receive is late, as a user's often is.
constexpr std::size_t max_unasked_send = std::size_t{64} << 10;

// An operation may send to every peer in one step, and a step must be short.
constexpr std::size_t max_direct_payload = std::size_t{8} << 10;

header address_of(const exchange& x, frame_type type) noexcept {
  return {.type = type, .lane = x.home->key, .sequence = x.sequence, .sig = x.sig};
}

}  // namespace

std::size_t node::budget_for(int size) noexcept {
  const std::size_t share = (std::size_t{8} << 20) / static_cast<std::size_t>(size);
  return std::max(share, std::size_t{32} << 10);
}

node::node(int rank, int size, std::size_t budget, core::pool& memory)
    : rank_(rank),
      size_(size),
      budget_(budget),
      pool_(memory),
      peers_(static_cast<std::size_t>(size)) {
  for (peer_state& p : peers_) p.credit = budget;
}

node::~node() {
  for (auto& entry : lanes_) forget_arrivals(entry.second);
}

lane& node::open(std::uint64_t key) {
  if (last_lane_ != nullptr && last_lane_->key == key) return *last_lane_;
  const auto [entry, created] = lanes_.try_emplace(key, key, size());
  last_lane_ = &entry->second;
  for (int peer = 0; created && peer < size() && !last_lane_->lost; ++peer) {
    last_lane_->lost = of(peer).gone;
  }
  return *last_lane_;
}

void node::leave(lane& l) {
  l.left = true;
  forget_arrivals(l);
  // The others may hear that this rank has left before they hear of the trouble that made it.
  if (l.broken) {
    notify_members(l, {.type = frame_type::broken, .lane = l.key}, l.broken);
  } else if (l.lost) {
    notify_members(l,
                   {.type = frame_type::failed,
                    .lane = l.key,
                    .sequence = l.started,
                    .number = lane::endless - l.started},
                   l.lost);
  }
  notify_members(l, {.type = frame_type::leave, .lane = l.key, .sequence = l.started});
}

void node::begin_collective(exchange& x, lane& l, const signature& sig, const error& refused) {
  x.sig = sig;
  x.home = &l;
  x.sequence = l.started++;
  x.heard_previous = size() == 1;
  x.told_next = size() == 1 || x.sent_ahead;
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

void node::begin_point_to_point(exchange& x, lane& l, const signature& sig, int peer,
                                std::uint32_t tag) {
  x.sig = sig;
  x.home = &l;
  x.sequence = tag;
  x.peer = peer;
  x.told_next = x.heard_previous = true;
  l.point_to_point.push_back(x);
  if (l.broken) abandon(x, l.broken, false);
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

void node::send(exchange& x, transfer& t, int peer, std::span<const std::byte> data) {
  if (x.home == nullptr || x.sent_ahead) return;
  peer_state& p = of(peer);
  if (is_absent(*x.home, peer)) {
    track(x, t, peer, data.size(), phase::posted);
    return strand(x, peer);
  }
  x.told_next = x.told_next || peer == next_rank();
  const std::size_t limit =
      x.point_to_point() ? std::min(p.max_payload, max_unasked_send) : p.max_payload;
  if (data.size() <= limit && charge_for(data.size()) <= p.credit) {
    p.credit -= charge_for(data.size());
    t.head = address_of(x, frame_type::message);
    t.head.length = static_cast<std::uint32_t>(data.size());
    t.payload = data.data();
    if (write_now(p, t.head, t.payload)) {
      t.peer = peer;
      if (x.point_to_point()) {
        finish(x);
        make_ready(x);
      }
      return;
    }
  } else {
    t.head = address_of(x, frame_type::offer);
    t.head.length = sizeof t.size;
    t.head.number = ++p.last_ticket;
    t.payload = reinterpret_cast<const std::byte*>(&t.size);
  }
  track(x, t, peer, data.size(), phase::queued);
  t.source = data.data();
  p.out.push(t);
  want_write(peer);
}

void node::receive(exchange& x, transfer& t, int peer, std::span<std::byte> data, consumer* sink) {
  if (x.home == nullptr) return;
  lane& l = *x.home;
  track(x, t, peer, data.size(), phase::posted);
  t.target = data.data();
  t.sink = sink;

  inbox& box = x.point_to_point() ? l.tags[lane::tag_key(peer, x.sequence)] : x.messages;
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
  if (x.home == nullptr || std::exchange(x.told_next, true) || is_absent(*x.home, next_rank()))
    return;
  x.own.head = address_of(x, frame_type::check);
  if (write_now(of(next_rank()), x.own.head, nullptr)) return;
  track(x, x.own, next_rank(), 0, phase::queued);
  of(next_rank()).out.push(x.own);
  want_write(next_rank());
}

void node::probe(exchange& x) {
  if (x.home == nullptr || x.point_to_point()) return;
  for (int peer = 0; peer < size(); ++peer) {
    // Probes would only pile up behind frames that a peer is not taking.
    if (peer != rank_ && x.home->of(peer).started <= x.sequence && of(peer).out.empty()) {
      notify(peer, address_of(x, frame_type::probe));
    }
  }
}

std::vector<int> node::awaited(exchange& x) const {
  if (x.point_to_point()) return {x.peer};
  std::vector<int> ranks;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank_ && x.home->of(peer).started <= x.sequence) ranks.push_back(peer);
  }
  if (!ranks.empty()) return ranks;
  for (const transfer& t : x.transfers) ranks.push_back(t.peer);
  if (!x.heard_previous) ranks.push_back(previous_rank());
  std::sort(ranks.begin(), ranks.end());
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

void node::finish(exchange& x) {
  if (x.home == nullptr) return;
  lane& l = *std::exchange(x.home, nullptr);
  if (x.point_to_point()) {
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

void node::notify(int peer, const header& head, const error& cause) {
  if (of(peer).gone) return;
  of(peer).out.push_notice(head, cause ? core::encoder().put(cause).bytes() : std::string());
  want_write(peer);
}

/// `leave` goes to all, this rank too, and after it nothing: so it tells them when to forget the
/// lane.
void node::notify_members(lane& l, const header& head, const error& cause) {
  for (int peer = 0; peer < size(); ++peer) {
    if (head.type == frame_type::leave || (peer != rank_ && !l.of(peer).left)) {
      notify(peer, head, cause);
    }
  }
}

bool node::has_output() const noexcept {
  return has_writers() && std::any_of(peers_.begin(), peers_.end(),
                                      [](const peer_state& p) { return !p.out.empty(); });
}

std::size_t node::records() const noexcept {
  std::size_t count = lanes_.size();
  for (const auto& [key, l] : lanes_) {
    count += l.live.size() + l.early.size() + l.doomed.size() + l.tags.size();
  }
  for (const peer_state& p : peers_)
    count += p.sending.size() + p.receiving.size() + p.offers.size();
  return count;
}

std::size_t node::outgoing(int peer, std::span<link::frame> frames, std::size_t bytes) {
  peer_state& p = of(peer);
  if (!p.out.empty()) return p.out.gather(frames, bytes);
  if (std::exchange(p.writing, false)) --writers_;
  return 0;
}

void node::written(int peer, std::size_t bytes) {
  of(peer).out.consume(bytes, [this](transfer& t) { frame_sent(t); });
}

void node::frame_sent(transfer& t) {
  peer_state& p = of(t.peer);
  if (t.head.type == frame_type::offer) {
    t.state = phase::offered;
    p.sending.emplace(t.head.number, &t);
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
