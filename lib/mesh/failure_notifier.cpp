#include <algorithm>

#include "core/failure.hpp"
#include "mesh/protocol.hpp"

namespace convene::mesh {

void failure_notifier::abort(context& ctx, const error& cause) {
  protocol_.sweeps.bring_up_to_date(ctx);
  const error& loss = ctx.known_loss();
  if (loss && cause == errc::aborted) {
    abort_tree(ctx,
               error(cause.code(), fmt::format("{}, after {}", cause.message(), loss.message()),
                     {cause.ranks().begin(), cause.ranks().end()}));
  } else {
    abort_tree(ctx, cause);
  }
  protocol_.contexts.collect();
}

void failure_notifier::fail_context(context& ctx, const error& cause) {
  if (ctx.health.broken()) return;
  ctx.health.worsen(context_health::state::broken, cause);
  // Send `broken` before any agreement request fails, so that a peer's errors all give one cause.
  send_broken(ctx);
  fail_operations(ctx);
}

void failure_notifier::abort_tree(context& ctx, const error& cause, bool notify,
                                  context_health::state to) {
  using state = context_health::state;
  const state before = ctx.health.worsen(to, cause);
  if (before >= to) return;
  if (before != state::aborted) {
    aborted_group_ |= &ctx.root() == &ctx;
    if (notify) send_broken(ctx);
    if (before == state::intact) fail_operations(ctx);
    while (!ctx.committed.empty())
      protocol_.operations.fail_now(ctx.committed.front(), ctx.health.aborted(), false);
    // One `broken` frame covers the lanes beneath `ctx` too, if this rank can still send on `ctx`.
    ctx.children_notify = notify && !ctx.active();
  }
  protocol_.sweeps.sweep_children(ctx);
}

void failure_notifier::fail_operations(context& broken) {
  fail_collectives(broken, 0, endless, broken.health.broken(), false);
  broken.prefailed.clear();
  protocol_.sweeps.sweep_operations(broken);
}

void failure_notifier::fail_collectives(context& ctx, std::uint64_t first, std::uint64_t end,
                                        const error& cause, bool notify) {
  const std::uint64_t next = std::max(first, ctx.collectives.first_live());
  if (const std::uint64_t last = std::min(end, ctx.collectives.started()); next < last) {
    ctx.failing.push_back({next, last, next, cause, notify});
    protocol_.sweeps.begin(ctx);
  }
  protocol_.unexpected.discard_collectives(ctx, first, end);
}

void failure_notifier::send_failed(context& ctx, std::uint64_t first, std::uint64_t end,
                                   const error& cause) {
  // `peer_lost` alone proves nothing: a plan, a hook or a backend may pass on another group's loss.
  const error& loss = ctx.known_loss();
  const bool is_loss = loss && (cause == errc::peer_lost || cause.message() == loss.message());
  protocol_.peers.send_to_members(
      ctx,
      frames::failed{ctx.id, first, end - first, is_loss, protocol_.losses.first_death_in(ctx)},
      core::encoded(cause));
}

/// Every member forwards a `broken` frame, in case the first dies before it has notified them all.
void failure_notifier::send_broken(const context& ctx) {
  if (!ctx.active()) return;
  const error& aborted = ctx.health.aborted();
  protocol_.peers.send_to_members(
      ctx, frames::broken{ctx.id, static_cast<bool>(aborted), protocol_.losses.first_death_in(ctx)},
      core::encoded(aborted ? aborted : ctx.health.broken()));
}

bool failure_notifier::on(context& ctx, int peer, frames::failed frame, const error& cause) {
  protocol_.losses.learn_of_death(frame.dead_peer);
  if (!ctx.takes_messages()) return true;
  const std::uint64_t end = frame.first + frame.count;
  if (end < frame.first) return false;
  ctx.of(peer).started = std::max(ctx.of(peer).started, end);
  // A group that is forming may yet leave the lost rank out.
  if (context& root = ctx.root();
      frame.is_loss && root.opened() && !root.forming() && !root.reported_loss) {
    root.reported_loss = cause;
  }
  ctx.prefailed.add(std::max(frame.first, ctx.collectives.started()), end, cause,
                    protocol_.peers[peer].quota_used);
  fail_collectives(ctx, frame.first, end, cause, false);
  return true;
}

bool failure_notifier::on(context& ctx, int peer, frames::broken frame, const error& cause) {
  protocol_.losses.learn_of_death(frame.dead_peer);
  frame.aborted ? abort_tree(ctx, cause) : fail_context(ctx, cause);
  if (ctx.opened()) return true;
  // The unopened context now keeps an error too, so this peer is charged for both.
  ctx.charge = quota_charge(protocol_.peers[peer].quota_used,
                            quota_charge::weight_of_context(protocol_.size()) +
                                quota_charge::weight_with(ctx.health.broken()) - 1);
  return true;
}

}  // namespace convene::mesh
