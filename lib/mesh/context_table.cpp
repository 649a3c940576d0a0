#include <algorithm>

#include "mesh/protocol.hpp"

namespace convene::mesh {
namespace {

context::life_stage first_stage_of(context_kind kind) noexcept {
  return kind == context_kind::lane ? context::life_stage::active : context::life_stage::forming;
}

}  // namespace

void context_table::clear() noexcept {
  while (!all_.empty()) protocol_.pool.destroy(all_.front());
  by_id_.clear();
}

std::size_t context_table::held_entries() const noexcept {
  std::size_t count = by_id_.size();
  all_.for_each([&](const context& ctx) {
    count += 1 + ctx.collectives.live().size() + ctx.unexpected.size() + ctx.prefailed.size() +
             ctx.tags.size() + ctx.pending.size() + ctx.accept_queues.size();
  });
  return count;
}

context& context_table::open_world() {
  context& world = make(nullptr, {});
  world.ranks = std::make_shared<const group>(group::everyone(protocol_.rank(), protocol_.size()));
  world.stage = context::life_stage::active;
  world.id = 0;
  for (int peer = 0; peer < protocol_.size(); ++peer) learn_id(world, peer, 0);
  return world;
}

context& context_table::make(context* parent, context_key key) {
  auto& ctx = protocol_.pool.make<context>(protocol_.size());
  all_.push_back(ctx);
  ctx.key = key;
  if (parent == nullptr) return ctx;
  ctx.parent = parent;
  ctx.depth = parent->depth + 1;
  ctx.unmatched = true;
  parent->children.push_back(ctx);
  parent->pending[key].push(&ctx);
  for (int peer = 0; peer < protocol_.size(); ++peer) ctx.of(peer).left = parent->of(peer).left;
  return ctx;
}

/// Returns the oldest child with `key` that `peer` has not opened, creating one if necessary.
context& context_table::next_opening(context& parent, context_key key, int peer) {
  if (const auto found = parent.pending.find(key); found != parent.pending.end()) {
    const auto all = found->second.all();
    const auto next = std::ranges::partition_point(
        all, [peer](const context* ctx) { return ctx->of(peer).opened; });
    if (next != all.end()) return **next;
  }
  context& ctx = make(&parent, key);
  if (peer != protocol_.rank())
    ctx.charge = quota_charge(protocol_.peers[peer].quota_used,
                              quota_charge::weight_of_context(protocol_.size()));
  return ctx;
}

/// Sends the `open` or the `leave` of `ctx`. The operations on a large lane reach only a few of its
/// members, so a frame to each for every lane would cost far more than they do.
void context_table::announce(const context& ctx, const header& head) {
  const bool is_lane = ctx.key.kind == context_kind::lane && ctx.parent != nullptr;
  if (!is_lane || ctx.ranks->size() <= prompt_lane_size_ || ctx.id == context::no_id)
    return protocol_.peers.send_to_members(ctx, head);
  for (const int peer : ctx.ranks->peers()) {
    if (peer == protocol_.rank()) continue;
    protocol_.peers.hold_notice(peer, head);
    // The peer waits in a collective that this rank will never start.
    if (head.type == frame_type::leave && ctx.of(peer).started > ctx.collectives.started())
      protocol_.peers.release_notices(peer);
  }
}

void context_table::learn_id(context& ctx, int peer, std::uint64_t id) {
  by_id_.last_id(peer) = id;
  ctx.of(peer).opened = true;
  stop_awaiting(ctx, peer);
  ctx.of(peer).id = id;
  if (ctx.of(peer).left) return;
  ctx.of(peer).listed = true;
  by_id_.add(peer, id, ctx);
}

void context_table::forget_id(context& ctx, int peer) noexcept {
  if (!std::exchange(ctx.of(peer).listed, false)) return;
  by_id_.erase(peer, ctx.of(peer).id);
}

void context_table::stop_awaiting(context& ctx, int peer) noexcept {
  if (std::exchange(ctx.of(peer).awaited, false) && --ctx.awaited == 0) mark_for_collection(ctx);
}

context& context_table::open_orphan(const context& parent, context_key key, const error& cause) {
  context& ctx = make(nullptr, key);
  ctx.ranks = parent.ranks;
  ctx.stage = first_stage_of(key.kind);
  ctx.health.worsen(context_health::state::orphaned, cause);
  return ctx;
}

context& context_table::open(context& parent, context_key key) {
  protocol_.sweeps.bring_up_to_date(parent);
  if (!parent.admits(key.kind)) return open_orphan(parent, key, parent.health.aborted());
  context& ctx = next_opening(parent, key, protocol_.rank());
  if (!parent.children.is_swept()) inherit_departures(ctx);
  ctx.ranks = parent.ranks;
  ctx.stage = first_stage_of(key.kind);
  ctx.losses_applied = protocol_.losses.count();
  ctx.charge = {};
  ctx.id = by_id_.last_id(protocol_.rank()) + 1;
  learn_id(ctx, protocol_.rank(), ctx.id);
  for (const int peer : ctx.ranks->peers()) {
    ctx.of(peer).awaited = !ctx.of(peer).opened && !protocol_.peers.is_absent(ctx, peer);
    ctx.awaited += ctx.of(peer).awaited ? 1 : 0;
  }
  announce(ctx, frames::open{ctx.id, parent.id, static_cast<std::uint64_t>(key.kind), key.number,
                             key.internal});
  if (ctx.forming()) {
    ctx.depth = 0;
  } else {
    activate(ctx);
  }
  mark_for_collection(ctx);
  collect();
  return ctx;
}

bool context_table::on(int peer, frames::open frame) {
  if (frame.kind > static_cast<std::uint64_t>(context_kind::agree) ||
      has_opened(peer, frame.context_id) || frame.context_id == context::no_id ||
      !has_opened(peer, frame.parent_id)) {
    return false;
  }
  const context_key key{static_cast<context_kind>(frame.kind), frame.number,
                        static_cast<bool>(frame.internal)};
  context* parent = find(peer, frame.parent_id);
  by_id_.last_id(peer) = frame.context_id;
  if (parent == nullptr || !parent->admits(key.kind)) return true;
  if (parent->depth > context::max_depth) return false;
  context& ctx = next_opening(*parent, key, peer);
  learn_id(ctx, peer, frame.context_id);
  // The peer learns from our `leave` that this rank will never open it.
  if (parent->left() && !ctx.opened()) drop_unopened(*parent, key);
  return true;
}

void context_table::narrow(context& ctx, std::vector<int> peers) {
  ctx.ranks = std::make_shared<const group>(std::move(peers), protocol_.rank(), protocol_.size());
  ctx.stage = context::life_stage::active;
  for (int peer = 0; peer < protocol_.size(); ++peer) {
    if (ctx.ranks->rank_of(peer) < 0) exclude(ctx, peer);
  }
  activate(ctx);
}

/// Makes `ctx` and its descendants ignore the peer's frames. The peer's `open` is still matched.
void context_table::exclude(context& ctx, int peer) {
  ctx.of(peer).left = true;
  forget_id(ctx, peer);
  // No stream is claimed yet. Forget the newest first, since a parent destroys its substreams.
  std::vector<stream*> theirs;
  ctx.streams.for_each([&](stream& s) {
    if (s.peer == peer) theirs.push_back(&s);
  });
  for (; !theirs.empty(); theirs.pop_back()) protocol_.streams.forget(*theirs.back());
  ctx.children.for_each([&](context& child) { exclude(child, peer); });
}

/// Called when the context's members become known. Applies the leaves and losses seen so far.
void context_table::activate(context& ctx) {
  for (const int peer : ctx.ranks->peers()) {
    if (ctx.of(peer).left) apply_leave(ctx, peer);
  }
  if (protocol_.losses.count() > 0) ctx.health.lose_member(protocol_.losses.first_loss(ctx));
  if (ctx.health.broken()) protocol_.failures.send_broken(ctx);
  if (ctx.votes) protocol_.evictions.apply_all(ctx);
}

void context_table::leave(context& ctx) {
  protocol_.sweeps.bring_up_to_date(ctx);
  protocol_.sweeps.finish_failing(ctx);  // Only `failed` frames remain to send.
  if (const std::unique_ptr<vote_calls> calls = std::move(ctx.votes)) {
    for (context* paused : calls->unfinished) leave(*paused);
  }
  // The other ranks may get this `leave` before they learn of the loss that caused it.
  if (ctx.known_loss() && !ctx.health.broken())
    protocol_.failures.send_failed(ctx, ctx.collectives.started(), endless, ctx.known_loss());
  protocol_.losses.on_leaving(ctx);
  const bool moves_on = std::exchange(ctx.chain, nullptr).use_count() > 1;
  announce(ctx, frames::leave{ctx.id, ctx.collectives.started(), moves_on});
  ctx.stage = context::life_stage::left;
  ctx.voting.reset();
  forget_id(ctx, protocol_.rank());
  protocol_.unexpected.discard_collectives(ctx, 0, endless);
  ctx.prefailed.clear();
  if (!ctx.pending.empty()) ctx.children.begin_sweep();
  protocol_.sweeps.sweep_operations(ctx);
  if (ctx.unmatched)
    ctx.charge = quota_charge(protocol_.peers[protocol_.rank()].quota_used,
                              quota_charge::weight_of_context(protocol_.size()));
  mark_for_collection(ctx);
  collect();
  protocol_.quotas.enforce_own();
}

bool context_table::on(context& ctx, int peer, frames::leave frame) {
  if (frame.moves_on) protocol_.votes.on_moved_on(ctx, peer);
  ctx.of(peer).started = frame.started;
  ctx.of(peer).left = true;
  forget_id(ctx, peer);
  stop_awaiting(ctx, peer);
  if (ctx.active()) {
    apply_leave(ctx, peer);
    protocol_.sweeps.sweep_operations(ctx);
  }
  protocol_.votes.advance(ctx);
  protocol_.sweeps.sweep_children(ctx);
  return true;
}

/// Fails the collectives that `peer` never started.
void context_table::apply_leave(context& ctx, int peer) {
  const std::uint64_t started = ctx.of(peer).started;
  if (started >= ctx.health.closed_from()) return;
  ctx.health.close_from(started, protocol_.losses.absence(ctx, peer));
  protocol_.failures.fail_collectives(ctx, started, endless, ctx.health.member_left(), false);
}

void context_table::inherit(context& child) {
  context& ctx = *child.parent;
  if (!ctx.admits(child.key.kind) && !child.health.is_orphaned()) {
    ctx.pending.erase(child.key);  // Openings of this key are no longer matched.
    if (!child.opened()) return destroy(child);
    orphan(child);
  } else if (ctx.left() && !child.opened()) {
    return drop_unopened(ctx, context_key(child.key));
  }
  inherit_departures(child);
}

/// A peer that left the parent without opening `child` never will, so it has left `child` too.
void context_table::inherit_departures(context& child) {
  for (int peer = 0; peer < protocol_.size(); ++peer) {
    if (!child.parent->of(peer).left || child.of(peer).opened) continue;
    stop_awaiting(child, peer);
    if (!child.of(peer).left) on(child, peer, frames::leave{});
  }
}

void context_table::orphan(context& child) {
  const context& ctx = *child.parent;
  child.unmatched = false;
  child.charge = {};
  mark_for_collection(child);
  if (child.key.kind == context_kind::lane) {
    protocol_.failures.abort_tree(child, ctx.health.aborted(), ctx.children_notify,
                                  context_health::state::orphaned);
  } else if (child.voting) {
    if (!child.voting->failure) child.voting->failure = ctx.health.aborted();
    protocol_.votes.advance(child);
  }
}

/// Destroys the children with `key` that only other members have opened, which are the newest.
void context_table::drop_unopened(context& parent, context_key key) {
  const auto entry = parent.pending.find(key);
  openings& waiting = entry->second;
  while (!waiting.all().empty() && !waiting.all().back()->opened()) {
    destroy(*waiting.all().back());
    waiting.pop_newest();
  }
  if (waiting.all().empty()) parent.pending.erase(entry);
}

/// Destroys `ctx` and its descendants. The caller removes `ctx` from its parent's `pending`.
void context_table::destroy(context& ctx) {
  while (!ctx.children.empty()) destroy(ctx.children.front());
  protocol_.unexpected.discard_collectives(ctx, 0, endless);
  while (protocol_.unexpected.discard_next_tagged(ctx)) continue;
  while (!ctx.streams.empty()) protocol_.streams.forget(ctx.streams.front());
  for (int peer = 0; peer < protocol_.size(); ++peer) forget_id(ctx, peer);
  protocol_.pool.destroy(ctx);
}

void context_table::collect() {
  while (!collectable_.empty()) {
    context& ctx = collectable_.front();
    collectable_.pop_front();
    if (ctx.unmatched && ctx.opened() && ctx.awaited == 0) retire_matched(*ctx.parent, ctx.key);
    if (ctx.unmatched) continue;
    const bool unused = ctx.left() && ctx.children.empty() && !is_linked<in_sweep>(ctx);
    // A context that is not a lane's needs its parent only until the openings have matched.
    if (ctx.parent != nullptr && (unused || ctx.key.kind != context_kind::lane)) {
      mark_for_collection(*std::exchange(ctx.parent, nullptr));
      unlink<in_owner>(ctx);
    }
    if (unused) destroy(ctx);
  }
}

/// Removes from `parent.pending` the children with `key` that all members have opened. Each member
/// opens them in order, so they are the oldest.
void context_table::retire_matched(context& parent, context_key key) {
  if (!parent.admits(key.kind)) return;  // A sweep is about to orphan them.
  const auto entry = parent.pending.find(key);
  openings& waiting = entry->second;
  for (; !waiting.all().empty(); waiting.pop_oldest()) {
    context& oldest = *waiting.all().front();
    if (!oldest.opened() || oldest.awaited > 0) return;
    oldest.unmatched = false;
    oldest.charge = {};
    mark_for_collection(oldest);
  }
  parent.pending.erase(entry);
}

}  // namespace convene::mesh
