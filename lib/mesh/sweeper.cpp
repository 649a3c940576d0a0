#include <algorithm>

#include "mesh/protocol.hpp"

namespace convene::mesh {

void sweeper::sweep_operations(context& ctx) {
  ctx.point_to_point.begin_sweep();
  ctx.streams.begin_sweep();
  if (!ctx.accept_queues.empty()) ctx.next_queue = ctx.accept_queues.begin()->first;
  begin(ctx);
}

void sweeper::sweep_children(context& ctx) {
  ctx.children.begin_sweep();
  begin(ctx);
}

void sweeper::begin(context& ctx) {
  if (is_linked<in_sweep>(ctx)) return;
  fresh_.push_front(ctx);
  if (!sweeping_) run(false);
}

void sweeper::sweep() {
  run(true);
  protocol_.contexts.collect();
}

void sweeper::finish_failing(context& ctx) {
  while (!ctx.failing.empty()) fail_next_collective(ctx);
}

void sweeper::finish_all() {
  while (behind_) run(true);
}

/// Runs one slice. Only `sweep` and `finish_all` work on the backlog, since that may destroy things
/// that a caller of `begin` is using.
void sweeper::run(bool with_backlog) {
  sweeping_ = true;
  for (int steps = 0; steps < slice_; ++steps) {
    if (fresh_.empty()) {
      if (!with_backlog || !step_backlog()) break;
    } else if (context& ctx = fresh_.front(); !step(ctx)) {
      unlink<in_sweep>(ctx);
      protocol_.contexts.mark_for_collection(ctx);
    }
  }
  backlog_.splice(with_backlog ? backlog_.begin() : backlog_.end(), fresh_);
  sweeping_ = false;
  behind_ =
      !backlog_.empty() || !protocol_.contexts.all().is_swept() || protocol_.peers.has_dropped();
}

/// Does one step of the backlog. Returns false if there is none.
bool sweeper::step_backlog() {
  if (!backlog_.empty()) {
    fresh_.splice(fresh_.end(), backlog_, backlog_.begin());
    if (!step(fresh_.back())) {
      protocol_.contexts.mark_for_collection(fresh_.back());
      fresh_.pop_back();
    }
  } else if (context* ctx = protocol_.contexts.all().next()) {
    behind_ = true;
    if (ctx->opened()) bring_up_to_date(*ctx);
  } else if (protocol_.peers.has_dropped()) {
    protocol_.peers.discard_dropped();
  } else {
    return false;
  }
  return true;
}

void sweeper::bring_up_to_date(context& ctx) {
  if (!behind_) return;
  if (ctx.parent != nullptr) {
    bring_up_to_date(*ctx.parent);
    if (!ctx.parent->children.is_swept()) protocol_.contexts.inherit(ctx);
  }
  protocol_.losses.apply(ctx);
}

void sweeper::bring_up_to_date(operation& op) {
  if (!behind_ || op.ctx == nullptr) return;
  bring_up_to_date(*op.ctx);
  if (op.ctx == nullptr) return;
  if (op.point_to_point()) return check_point_to_point(op);
  for (const context::failing_range& range : op.ctx->failing) {
    if (op.sequence >= range.next && op.sequence < range.end)
      return protocol_.operations.fail_now(op, error(range.cause), range.notify);
  }
}

/// Does one step of the context's sweep. Returns false if the sweep is over.
bool sweeper::step(context& ctx) {
  if (!ctx.failing.empty()) {
    fail_next_collective(ctx);
  } else if (operation* op = ctx.point_to_point.next()) {
    check_point_to_point(*op);
  } else if (ctx.next_queue) {
    protocol_.streams.fail_next_acceptor(ctx);
  } else if (stream* s = ctx.streams.next()) {
    protocol_.streams.check(*s);
  } else if (!ctx.watchers.empty() && ctx.ends_watches()) {
    protocol_.operations.make_runnable(ctx.watchers.front());
    protocol_.operations.finish(ctx.watchers.front());
  } else if (context* child = ctx.children.next()) {
    protocol_.contexts.inherit(*child);
  } else {
    return !ctx.takes_messages() && protocol_.unexpected.discard_next_tagged(ctx);
  }
  return true;
}

/// Sends one `failed` frame for each run of collectives, since there may be very many.
void sweeper::fail_next_collective(context& ctx) {
  context::failing_range& range = ctx.failing.front();
  const std::uint64_t sequence = std::max(range.next, ctx.collectives.first_live());
  operation* const op = sequence < range.end ? ctx.collectives.find(sequence) : nullptr;
  if (op == nullptr || sequence != range.next) {
    if (range.notify && range.unsent < range.next)
      protocol_.failures.send_failed(ctx, range.unsent, range.next, range.cause);
    range.unsent = op != nullptr ? sequence : sequence + 1;
  }
  range.next = sequence + 1;
  if (sequence >= range.end) ctx.failing.pop_front();
  if (op != nullptr) protocol_.operations.fail_now(*op, error(range.cause), false);
}

void sweeper::check_point_to_point(operation& op) {
  const context& ctx = *op.ctx;
  // A queued send leaves a tombstone in its place. Otherwise a later send, which the sweep has yet
  // to reach, could go out first and match its receive.
  const bool is_queued =
      !op.requests.empty() && op.requests.front().state == request::phase::queued;
  if (ctx.health.broken()) return protocol_.operations.fail_now(op, ctx.health.broken(), is_queued);
  if (op.peer == any_peer) return protocol_.operations.fail_if_all_absent(op);
  // A peer that proposed a timestamp and then left has done its part, or it would have said so.
  if (ctx.of(op.peer).left ? !peer_has_proposed(op) : protocol_.peers[op.peer].disconnected)
    protocol_.operations.fail_now(op, protocol_.losses.absence(ctx, op.peer), false);
}

}  // namespace convene::mesh
