#include "core/sorted_set.hpp"
#include "mesh/protocol.hpp"

namespace convene::mesh {

void operation_tracker::begin_collective(operation& op, context& ctx, const signature& sig,
                                         const error& rejected) {
  op.sig = sig;
  op.ctx = &ctx;
  op.sequence = ctx.collectives.add(&op);
  op.check_received = ctx.ranks->size() == 1;
  op.check_sent = op.check_received || op.sent_ahead;

  const context_health& health = ctx.health;
  const error prefailed = ctx.prefailed.take(op.sequence);
  if (rejected) {
    fail_now(op, rejected, !prefailed && !health.broken());
  } else if (prefailed || health.broken()) {
    fail_now(op, prefailed ? prefailed : health.broken(), false);
  } else if (health.lost()) {
    fail_now(op, health.lost(), true);
  } else if (op.sequence >= health.closed_from()) {
    fail_now(op, health.member_left(), false);
  }
  if (!ctx.unexpected.empty() && ctx.unexpected.begin()->first == op.sequence)
    protocol_.matching.adopt_unexpected(op, ctx);
}

void operation_tracker::begin_point_to_point(operation& op, context& ctx, const signature& sig,
                                             int rank, std::uint32_t tag) {
  op.sig = sig;
  op.ctx = &ctx;
  op.sequence = tag;
  op.peer = rank == any_rank ? any_peer : ctx.ranks->peer_of(rank);
  op.check_sent = op.check_received = true;
  ctx.point_to_point.push_back(op);
  if (ctx.health.broken()) fail_now(op, ctx.health.broken(), false);
}

void operation_tracker::begin_on_stream(operation& op, stream& s, const signature& sig) {
  begin_point_to_point(op, *s.ctx, sig, s.ctx->ranks->rank_of(s.peer), 0);
  op.sequence = stream::first_tag + s.address;
  op.on_stream = &s;
  // This rank may have left the context, and the sweep may not have ended the stream yet.
  if (op.ctx != nullptr && op.ctx->left()) fail_now(op, op.ctx->why_unusable(), false);
}

void operation_tracker::begin_watch(operation& op, context& ctx) {
  op.sig = {.kind = detail::op_kind::failed};
  op.ctx = &ctx;
  if (!ctx.ends_watches()) return ctx.watchers.push_back(op);
  finish(op);
  make_runnable(op);
}

std::vector<int> operation_tracker::awaited(const operation& op) const {
  const context& ctx = *op.ctx;
  std::vector<int> ranks;
  const auto add = [&](int peer) { ranks.push_back(ctx.ranks->rank_of(peer)); };
  if (op.point_to_point()) {
    if (op.peer != any_peer && !peer_has_proposed(op)) add(op.peer);
    return ranks;
  }
  if (!op.collective()) return protocol_.votes.awaited(op);
  for (const int peer : ctx.ranks->peers()) {
    if (peer != protocol_.rank() && ctx.of(peer).started <= op.sequence) add(peer);
  }
  if (!ranks.empty()) return ranks;
  if (op.is_offloaded()) {
    ranks = offload_tracker::awaited(op);
  } else {
    for (const request& req : op.requests) add(req.peer);
    if (op.one_step != nullptr) std::ranges::for_each(one_step_tracker::awaited(op), add);
    if (!op.check_received) add(ctx.ranks->previous());
  }
  return core::sorted_set(std::move(ranks));
}

void operation_tracker::finish(operation& op) {
  if (op.ctx == nullptr) return;
  context& ctx = *std::exchange(op.ctx, nullptr);
  // The links must not close before the kernel has delivered what this success depends on.
  if (op.wrote_to_kernel && !op.failure) {
    op.collective() ? protocol_.peers.rely_on_written(*ctx.ranks)
                    : protocol_.peers[op.peer].out.rely_on_written();
  }
  if (!op.collective() || op.offload >= operation::offload_state::committed) {
    if (ctx.voting && ctx.voting->call == &op) ctx.voting->call = nullptr;
    return unlink<in_owner>(op);
  }
  if (op.one_step != nullptr) protocol_.one_steps.detach(op);
  protocol_.unexpected.discard_all(op.messages.unexpected);
  ctx.collectives.erase(op.sequence);
}

void operation_tracker::complete(request& req) {
  req.state = request::phase::idle;
  unlink<in_owner>(req);
  make_runnable(*req.owner);
  // Nothing that happens from now on may fail a send or receive that has succeeded.
  if (req.owner->point_to_point()) finish(*req.owner);
}

void operation_tracker::cancel(request& req, const error& cause, bool notify) {
  using phase = request::phase;
  if (req.state == phase::cts_sent || req.state == phase::reading || req.state == phase::matched) {
    protocol_.receives.cancel(req, cause, notify);
  } else if (req.state != phase::posted) {
    protocol_.sends.cancel(req, cause, notify);
  }
  req.state = phase::idle;
  unlink<in_queue>(req);
  unlink<in_owner>(req);
}

void operation_tracker::fail(operation& op, const error& cause) {
  if (op.ctx == nullptr) return;
  if (op.point_to_point() && !op.requests.empty() &&
      !protocol_.sends.try_withhold(op.requests.front())) {
    // The receive will succeed, so the send must too. `cancel` copies any frame that is half out.
    request& req = op.requests.front();
    cancel(req, cause, false);
    protocol_.peers[req.peer].out.rely_on_queued();
    return complete(req);
  }
  context& ctx = *op.ctx;
  fail_now(op, cause, true);
  if (op.point_to_point() && op.peer != any_peer) protocol_.quotas.bound_controls(ctx, op.peer);
  if (!op.collective()) return;
  for (const int peer : ctx.ranks->peers()) protocol_.quotas.bound_controls(ctx, peer);
}

void operation_tracker::fail_now(operation& op, const error& cause, bool notify) {
  using offload_state = operation::offload_state;
  context& ctx = *op.ctx;
  op.failure = cause;
  const bool uses_commit =
      op.offload == offload_state::uncommitted || op.offload == offload_state::committed;
  while (!op.requests.empty())
    cancel(op.requests.front(), op.failure, uses_commit || (notify && op.point_to_point()));
  finish(op);
  make_runnable(op);
  if (op.point_to_point()) {
    ctx.erase_if_empty(op.peer, op.sequence);
  } else if (notify && op.collective()) {
    protocol_.failures.send_failed(ctx, op.sequence, op.sequence + 1, op.failure);
  } else if (notify && ctx.voting) {
    protocol_.votes.send_failed(ctx, op.failure);
  }
  if (op.offload == offload_state::committed) protocol_.offloads.abort_group(ctx, op.failure);
}

/// If the peer started this collective and then left, the collective has failed somewhere. It keeps
/// waiting here for the frame that gives the cause.
void operation_tracker::fail_for_absent(operation& op, int peer) {
  if (op.point_to_point() || !op.ctx->of(peer).left)
    fail_now(op, protocol_.losses.absence(op, peer), true);
}

void operation_tracker::fail_if_all_absent(operation& op) {
  if (const error cause = protocol_.losses.absence_of_all(*op.ctx)) fail_now(op, cause, false);
}

void operation_tracker::fail_with_peer(request& req, const error& cause) {
  operation& op = *req.owner;
  // Frames come in order, so a failure with no timestamp before it proves that no rank has started.
  if (op.offload == operation::offload_state::committed && as_agreement(req).timestamp == 0)
    op.offload = operation::offload_state::rolled_back;
  fail_now(op, cause, false);
}

}  // namespace convene::mesh
