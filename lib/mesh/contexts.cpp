// The tree of contexts: opening them, matching the members' openings, and freeing them.
//
// Each rank picks its own id for a context, and sends it in an `open` before using it. As a peer's
// frames come in order, its k-th `open` of a key is matched with no count that outlives a context.

#include <algorithm>

#include "core/failure.hpp"
#include "mesh/protocol.hpp"

namespace convene::mesh {
namespace {

constexpr std::uint8_t internal_bit = 0x80;  // Beside the kind, in an `open`.

}  // namespace

context& protocol::make_context(context* parent, context_key key) {
  auto& ctx = pool_.make<context>(size());
  contexts_.push_back(ctx);
  ctx.key = key;
  ctx.forming = key.kind != context_kind::lane;
  if (parent == nullptr) return ctx;
  ctx.parent = parent;
  ctx.depth = parent->depth + 1;
  ctx.unmatched = true;
  parent->children.push_back(ctx);
  parent->pending[key].push(ctx);
  for (int peer = 0; peer < size(); ++peer) ctx.of(peer).left = parent->of(peer).left;
  return ctx;
}

/// The oldest child with `key` that `peer` has not opened; a new one if there is none.
context& protocol::next_opening(context& parent, context_key key, int peer) {
  if (const auto found = parent.pending.find(key); found != parent.pending.end()) {
    const auto all = found->second.all();
    const auto next = std::ranges::partition_point(
        all, [peer](const context* ctx) { return ctx->of(peer).opened; });
    if (next != all.end()) return **next;
  }
  context& ctx = make_context(&parent, key);
  if (peer != rank_)
    ctx.charge = quota_charge(of(peer).quota_used, quota_charge::weight_of_context(size()));
  return ctx;
}

void protocol::learn_id(context& ctx, int peer, std::uint64_t id) {
  of(peer).last_context_id = id;
  ctx.of(peer).opened = true;
  stop_awaiting(ctx, peer);
  ctx.of(peer).id = id;
  if (ctx.of(peer).left) return;
  ctx.of(peer).listed = true;
  of(peer).contexts.emplace(id, &ctx);
}

void protocol::forget_id(context& ctx, int peer) noexcept {
  if (!std::exchange(ctx.of(peer).listed, false)) return;
  of(peer).contexts.erase(ctx.of(peer).id);
  of(peer).recent = nullptr;
}

void protocol::stop_awaiting(context& ctx, int peer) {
  if (std::exchange(ctx.of(peer).awaited, false) && --ctx.awaited == 0) mark_for_collection(ctx);
}

/// Makes a context that is broken from the start, and that no other member is told of.
context& protocol::make_orphan(const context& parent, context_key key, const error& cause) {
  context& ctx = make_context(nullptr, key);
  ctx.ranks = parent.ranks;
  ctx.orphaned = true;
  ctx.broken = ctx.aborted = cause;
  return ctx;
}

context& protocol::open(context& parent, context_key key) {
  bring_up_to_date(parent);
  if (!parent.admits(key.kind)) return make_orphan(parent, key, parent.aborted);
  context& ctx = next_opening(parent, key, rank_);
  if (!parent.children.is_swept()) inherit_departures(ctx);
  ctx.ranks = parent.ranks;
  ctx.losses_applied = lost_peers_.size();
  ctx.charge = {};
  ctx.id = of(rank_).last_context_id + 1;
  learn_id(ctx, rank_, ctx.id);
  for (const int peer : ctx.ranks->peers()) {
    ctx.of(peer).awaited = !ctx.of(peer).opened && !is_absent(ctx, peer);
    ctx.awaited += ctx.of(peer).awaited ? 1 : 0;
  }
  send_control_to_all(ctx,
                      {.type = frame_type::open,
                       .detail = static_cast<std::uint8_t>(static_cast<std::uint8_t>(key.kind) |
                                                           (key.internal ? internal_bit : 0)),
                       .sequence = parent.id,
                       .number = key.number});
  if (ctx.forming) {
    ctx.depth = 0;
  } else {
    activate(ctx);
  }
  mark_for_collection(ctx);
  collect_contexts();
  return ctx;
}

bool protocol::on_open(int peer, const header& head) {
  const context_key key{static_cast<context_kind>(head.detail & ~internal_bit), head.number,
                        (head.detail & internal_bit) != 0};
  if (key.kind > context_kind::shrink || head.context_id <= of(peer).last_context_id ||
      head.context_id == context::no_id || head.sequence > of(peer).last_context_id) {
    return false;
  }
  context* parent = find_context(peer, head.sequence);
  of(peer).last_context_id = head.context_id;
  if (parent == nullptr || !parent->admits(key.kind)) return true;
  if (parent->depth > context::max_depth) return false;
  context& ctx = next_opening(*parent, key, peer);
  learn_id(ctx, peer, head.context_id);
  // The peer learns from our `leave` that this rank will never open it.
  if (parent->left && !ctx.opened()) drop_unopened(*parent, key);
  return true;
}

void protocol::narrow(context& ctx, std::vector<int> peers) {
  ctx.ranks = std::make_shared<const group>(std::move(peers), rank_, size());
  ctx.forming = false;
  for (int peer = 0; peer < size(); ++peer) {
    if (ctx.ranks->rank_of(peer) < 0) exclude(ctx, peer);
  }
  activate(ctx);
}

/// From now on the peer's frames about `ctx` are ignored. Its `open` is still matched.
void protocol::exclude(context& ctx, int peer) {
  ctx.of(peer).left = true;
  forget_id(ctx, peer);
  // None of its streams is claimed yet. Newest first, since a parent destroys its substreams.
  std::vector<stream*> theirs;
  ctx.streams.for_each([&](stream& s) {
    if (s.peer == peer) theirs.push_back(&s);
  });
  for (; !theirs.empty(); theirs.pop_back()) destroy(*theirs.back());
  ctx.children.for_each([&](context& child) { exclude(child, peer); });
}

/// Now that the context's members are known, applies the leaves and losses that have come so far.
void protocol::activate(context& ctx) {
  for (const int peer : ctx.ranks->peers()) {
    if (ctx.of(peer).left) {
      apply_leave(ctx, peer);
    } else if (!ctx.lost && (of(peer).disconnected || !of(peer).lost_by.empty())) {
      ctx.lost = loss_of(ctx, peer);
    }
  }
  if (ctx.broken) send_broken(ctx);
}

void protocol::leave(context& ctx) {
  bring_up_to_date(ctx);
  while (!ctx.failing.empty()) fail_next_collective(ctx);  // Only `failed` frames remain to send.
  if (const std::unique_ptr<shrink_calls> calls = std::move(ctx.shrinks)) {
    for (context* paused : calls->unfinished) leave(*paused);
  }
  // The other ranks may get this `leave` before they learn of the loss that caused it.
  if (ctx.known_loss() && !ctx.broken)
    send_failed(ctx, ctx.started, context::endless, ctx.known_loss());
  const bool moves_on = std::exchange(ctx.chain, nullptr).use_count() > 1;
  send_control_to_all(ctx, {.type = frame_type::leave,
                            .detail = static_cast<std::uint8_t>(moves_on),
                            .sequence = ctx.started});
  ctx.left = true;
  ctx.shrink.reset();
  forget_id(ctx, rank_);
  discard_unexpected(ctx, 0, context::endless);
  ctx.prefailed.clear();
  if (!ctx.pending.empty()) ctx.children.begin_sweep();
  sweep_operations(ctx);
  if (ctx.unmatched)
    ctx.charge = quota_charge(of(rank_).quota_used, quota_charge::weight_of_context(size()));
  mark_for_collection(ctx);
  collect_contexts();
  enforce_own_quota();
}

void protocol::on_leave(context& ctx, int peer, std::uint64_t started) {
  ctx.of(peer).started = started;
  ctx.of(peer).left = true;
  forget_id(ctx, peer);
  stop_awaiting(ctx, peer);
  if (ctx.active()) {
    apply_leave(ctx, peer);
    sweep_operations(ctx);
  }
  advance_shrink(ctx);
  sweep_children(ctx);
}

/// Fails the collectives that `peer` never started.
void protocol::apply_leave(context& ctx, int peer) {
  const std::uint64_t started = ctx.of(peer).started;
  if (started >= ctx.member_left_at) return;
  ctx.member_left_at = started;
  ctx.member_left = absence(ctx, peer);
  fail_collectives(ctx, started, context::endless, ctx.member_left, false);
}

/// Applies its parent's state to `child`. That may destroy a child that this rank has not opened.
void protocol::inherit(context& child) {
  context& ctx = *child.parent;
  if (!ctx.admits(child.key.kind) && !child.orphaned) {
    ctx.pending.erase(child.key);  // Such openings are no longer matched.
    if (!child.opened()) return destroy(child);
    orphan(child);
  } else if (ctx.left && !child.opened()) {
    return drop_unopened(ctx, context_key(child.key));
  }
  inherit_departures(child);
}

void protocol::inherit_departures(context& child) {
  for (int peer = 0; peer < size(); ++peer) {
    if (!child.parent->of(peer).left || child.of(peer).opened) continue;
    child.of(peer).left ? stop_awaiting(child, peer) : on_leave(child, peer, 0);
  }
}

void protocol::orphan(context& child) {
  const context& ctx = *child.parent;
  child.unmatched = false;
  child.charge = {};
  mark_for_collection(child);
  if (child.key.kind == context_kind::lane) {
    child.orphaned = true;
    child.aborted ? sweep_children(child) : abort_tree(child, ctx.aborted, ctx.children_notify);
  } else if (child.shrink) {
    if (!child.shrink->failure) child.shrink->failure = ctx.aborted;
    advance_shrink(child);
  }
}

void protocol::drop_unopened(context& parent, context_key key) {
  const auto entry = parent.pending.find(key);
  context::openings& openings = entry->second;
  while (!openings.all().empty() && !openings.all().back()->opened()) {
    destroy(*openings.all().back());
    openings.pop_newest();
  }
  if (openings.all().empty()) parent.pending.erase(entry);
}

/// Destroys its descendants too. The caller removes it from its parent's `pending`.
void protocol::destroy(context& ctx) {
  while (!ctx.children.empty()) destroy(ctx.children.front());
  discard_unexpected(ctx, 0, context::endless);
  while (discard_next_unexpected(ctx)) continue;
  while (!ctx.streams.empty()) forget_stream(ctx.streams.front());
  for (int peer = 0; peer < size(); ++peer) forget_id(ctx, peer);
  pool_.destroy(ctx);
}

/// Contexts that this rank has opened are freed only here, so that no caller's reference dangles.
void protocol::collect_contexts() {
  while (!collectable_.empty()) {
    context& ctx = collectable_.front();
    collectable_.pop_front();
    if (ctx.unmatched && ctx.opened() && ctx.awaited == 0) retire_matched(*ctx.parent, ctx.key);
    if (ctx.unmatched) continue;
    const bool unused = ctx.left && ctx.children.empty() && !is_linked<in_sweep>(ctx);
    if (ctx.parent != nullptr && (unused || ctx.key.kind != context_kind::lane)) {
      mark_for_collection(*std::exchange(ctx.parent, nullptr));
      unlink<in_owner>(ctx);
    }
    if (unused) destroy(ctx);
  }
}

/// A member opens the children of one key in order, so those that all have opened are the oldest.
void protocol::retire_matched(context& parent, context_key key) {
  if (!parent.admits(key.kind)) return;  // A sweep is about to orphan them.
  const auto entry = parent.pending.find(key);
  context::openings& openings = entry->second;
  for (; !openings.all().empty(); openings.pop_oldest()) {
    context& oldest = *openings.all().front();
    if (!oldest.opened() || oldest.awaited > 0) return;
    oldest.unmatched = false;
    oldest.charge = {};
    mark_for_collection(oldest);
  }
  parent.pending.erase(entry);
}

}  // namespace convene::mesh
