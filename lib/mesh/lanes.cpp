// The node's tree of lanes: opening them, matching the members' openings, and forgetting them.
//
// Each rank names its own openings, and says so before it uses one. As a peer's frames come in
// order, its k-th `open` of an id is matched without any count outliving the lanes themselves.

#include <algorithm>

#include "core/failure.hpp"
#include "mesh/node.hpp"

namespace convene::mesh {
namespace {

constexpr std::uint8_t internal_bit = 0x80;  // Beside the kind, in an `open`.

}  // namespace

lane& node::make_lane(lane* parent, lane_id id) {
  lane& l = pool_.make<lane>(size());
  lanes_.push_back(l);
  l.id = id;
  l.forming = id.kind != lane_kind::plain;
  if (parent == nullptr) return l;
  l.parent = parent;
  l.depth = parent->depth + 1;
  l.unmatched = true;
  parent->children.push_back(l);
  parent->pending[id].push(l);
  for (int peer = 0; peer < size(); ++peer) l.of(peer).left = parent->of(peer).left;
  return l;
}

/// The oldest opening of `id` that `peer` has not matched; a new one if there is none.
lane& node::next_opening(lane& parent, lane_id id, int peer) {
  if (const auto found = parent.pending.find(id); found != parent.pending.end()) {
    const auto all = found->second.all();
    const auto next =
        std::ranges::partition_point(all, [peer](const lane* l) { return l->of(peer).opened; });
    if (next != all.end()) return **next;
  }
  lane& l = make_lane(&parent, id);
  if (peer != rank_) l.kept = record(of(peer).records, record::weight_of_lane(size()));
  return l;
}

void node::learn_name(lane& l, int peer, std::uint64_t name) {
  of(peer).last_name = name;
  l.of(peer).opened = true;
  stop_awaiting(l, peer);
  l.of(peer).name = name;
  if (l.of(peer).left) return;
  l.of(peer).listed = true;
  of(peer).lanes.emplace(name, &l);
}

void node::forget_name(lane& l, int peer) noexcept {
  if (!std::exchange(l.of(peer).listed, false)) return;
  of(peer).lanes.erase(l.of(peer).name);
  of(peer).recent = nullptr;
}

void node::stop_awaiting(lane& l, int peer) {
  if (std::exchange(l.of(peer).awaited, false) && --l.awaited == 0) reconsider(l);
}

/// A lane that is broken from the start, and of which no other member hears.
lane& node::make_orphan(const lane& parent, lane_id id, const error& cause) {
  lane& l = make_lane(nullptr, id);
  l.ranks = parent.ranks;
  l.orphaned = true;
  l.broken = l.sealed = cause;
  return l;
}

lane& node::open(lane& parent, lane_id id) {
  bring_up_to_date(parent);
  if (!parent.admits(id.kind)) return make_orphan(parent, id, parent.sealed);
  lane& l = next_opening(parent, id, rank_);
  if (!parent.children.is_swept()) inherit_departures(l);
  l.ranks = parent.ranks;
  l.losses_heard = lost_peers_.size();
  l.kept = {};
  l.name = of(rank_).last_name + 1;
  learn_name(l, rank_, l.name);
  for (const int peer : l.ranks->peers()) {
    l.of(peer).awaited = !l.of(peer).opened && !is_absent(l, peer);
    l.awaited += l.of(peer).awaited ? 1 : 0;
  }
  notify_all(l, {.type = frame_type::open,
                 .detail = static_cast<std::uint8_t>(static_cast<std::uint8_t>(id.kind) |
                                                     (id.internal ? internal_bit : 0)),
                 .sequence = parent.name,
                 .number = id.number});
  if (l.forming) {
    l.depth = 0;
  } else {
    activate(l);
  }
  reconsider(l);
  tidy_lanes();
  return l;
}

bool node::on_open(int peer, const header& head) {
  const lane_id id{static_cast<lane_kind>(head.detail & ~internal_bit), head.number,
                   (head.detail & internal_bit) != 0};
  if (id.kind > lane_kind::shrink || head.lane <= of(peer).last_name ||
      head.lane == lane::nameless || head.sequence > of(peer).last_name) {
    return false;
  }
  lane* parent = named_by(peer, head.sequence);
  of(peer).last_name = head.lane;
  if (parent == nullptr || !parent->admits(id.kind)) return true;
  if (parent->depth > lane::max_depth) return false;
  lane& l = next_opening(*parent, id, peer);
  learn_name(l, peer, head.lane);
  // The peer learns from our leaving that this rank will never open it.
  if (parent->left && !l.opened()) drop_unopened(*parent, id);
  return true;
}

void node::narrow(lane& l, std::vector<int> peers) {
  l.ranks = std::make_shared<const group>(std::move(peers), rank_, size());
  l.forming = false;
  for (int peer = 0; peer < size(); ++peer) {
    if (l.ranks->rank_of(peer) < 0) shut_out(l, peer);
  }
  activate(l);
}

/// From now on the peer's frames about `l` are ignored. Its `open` is still matched.
void node::shut_out(lane& l, int peer) {
  l.of(peer).left = true;
  forget_name(l, peer);
  // None is held yet. From the newest, since a trunk takes its branches with it.
  std::vector<line*> theirs;
  l.lines.for_each([&](line& w) {
    if (w.peer == peer) theirs.push_back(&w);
  });
  for (; !theirs.empty(); theirs.pop_back()) destroy(*theirs.back());
  l.children.for_each([&](lane& child) { shut_out(child, peer); });
}

/// Now that its members are known, applies what has been heard about them.
void node::activate(lane& l) {
  for (const int peer : l.ranks->peers()) {
    if (l.of(peer).left) {
      close_from(l, peer);
    } else if (!l.lost && (of(peer).gone || !of(peer).lost_by.empty())) {
      l.lost = loss_of(l, peer);
    }
  }
  if (l.broken) tell_broken(l);
}

void node::leave(lane& l) {
  bring_up_to_date(l);
  while (!l.failing.empty()) fail_next_collective(l);  // Only their notices can be left.
  if (const std::unique_ptr<shrink_calls> calls = std::move(l.shrinks)) {
    for (lane* shelved : calls->unfinished) leave(*shelved);
  }
  // The others may hear that this rank has left before they hear of the loss that made it.
  if (l.known_loss() && !l.broken) tell_failed(l, l.started, lane::endless, l.known_loss());
  const bool moves_on = std::exchange(l.lineage, nullptr).use_count() > 1;
  notify_all(l, {.type = frame_type::leave,
                 .detail = static_cast<std::uint8_t>(moves_on),
                 .sequence = l.started});
  l.left = true;
  l.shrink.reset();
  forget_name(l, rank_);
  forget_early(l, 0, lane::endless);
  l.doomed.clear();
  if (!l.pending.empty()) l.children.begin_sweep();
  sweep_operations(l);
  if (l.unmatched) l.kept = record(of(rank_).records, record::weight_of_lane(size()));
  reconsider(l);
  tidy_lanes();
  shed_own();
}

void node::on_leave(lane& l, int peer, std::uint64_t started) {
  l.of(peer).started = started;
  l.of(peer).left = true;
  forget_name(l, peer);
  stop_awaiting(l, peer);
  if (l.active()) {
    close_from(l, peer);
    sweep_operations(l);
  }
  advance_shrink(l);
  sweep_children(l);
}

/// Fails the collectives that `peer` never started.
void node::close_from(lane& l, int peer) {
  const std::uint64_t started = l.of(peer).started;
  if (started >= l.closed_from) return;
  l.closed_from = started;
  l.closed = absence(l, peer);
  fail_collectives(l, started, lane::endless, l.closed, false);
}

/// Applies to `child` what has become of its parent. That may destroy one that is not opened.
void node::inherit(lane& child) {
  lane& l = *child.parent;
  if (!l.admits(child.id.kind) && !child.orphaned) {
    l.pending.erase(child.id);  // Such openings are no longer matched.
    if (!child.opened()) return destroy(child);
    orphan(child);
  } else if (l.left && !child.opened()) {
    return drop_unopened(l, lane_id(child.id));
  }
  inherit_departures(child);
}

void node::inherit_departures(lane& child) {
  for (int peer = 0; peer < size(); ++peer) {
    if (!child.parent->of(peer).left || child.of(peer).opened) continue;
    child.of(peer).left ? stop_awaiting(child, peer) : on_leave(child, peer, 0);
  }
}

void node::orphan(lane& child) {
  const lane& l = *child.parent;
  child.unmatched = false;
  child.kept = {};
  reconsider(child);
  if (child.id.kind == lane_kind::plain) {
    child.orphaned = true;
    child.sealed ? sweep_children(child) : seal(child, l.sealed, l.children_tell);
  } else if (child.shrink) {
    if (!child.shrink->failure) child.shrink->failure = l.sealed;
    advance_shrink(child);
  }
}

void node::drop_unopened(lane& parent, lane_id id) {
  const auto entry = parent.pending.find(id);
  lane::openings& openings = entry->second;
  while (!openings.all().empty() && !openings.all().back()->opened()) {
    destroy(*openings.all().back());
    openings.pop_newest();
  }
  if (openings.all().empty()) parent.pending.erase(entry);
}

/// With all beneath it. The caller sees to its parent's `pending`.
void node::destroy(lane& l) {
  while (!l.children.empty()) destroy(l.children.front());
  forget_early(l, 0, lane::endless);
  while (discard_next_arrival(l)) continue;
  while (!l.lines.empty()) forget_line(l.lines.front());
  for (int peer = 0; peer < size(); ++peer) forget_name(l, peer);
  pool_.destroy(l);
}

/// Lanes that this rank has opened go away only here, so that no caller's reference dangles.
void node::tidy_lanes() {
  while (!untidy_.empty()) {
    lane& l = untidy_.front();
    untidy_.pop_front();
    if (l.unmatched && l.opened() && l.awaited == 0) retire_matched(*l.parent, l.id);
    if (l.unmatched) continue;
    const bool unused = l.left && l.children.empty() && !is_linked<in_sweep>(l);
    if (l.parent != nullptr && (unused || l.id.kind != lane_kind::plain)) {
      reconsider(*std::exchange(l.parent, nullptr));
      unlink<in_owner>(l);
    }
    if (unused) destroy(l);
  }
}

/// A member opens an id in order, so the openings that all have matched are the oldest.
void node::retire_matched(lane& parent, lane_id id) {
  if (!parent.admits(id.kind)) return;  // A sweep is about to orphan them.
  const auto entry = parent.pending.find(id);
  lane::openings& openings = entry->second;
  for (; !openings.all().empty(); openings.pop_oldest()) {
    lane& oldest = *openings.all().front();
    if (!oldest.opened() || oldest.awaited > 0) return;
    oldest.unmatched = false;
    oldest.kept = {};
    reconsider(oldest);
  }
  parent.pending.erase(entry);
}

}  // namespace convene::mesh
