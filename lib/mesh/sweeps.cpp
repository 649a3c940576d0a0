// A context may hold a million operations and a group 100,000 lanes, and ending them all in one
// call would hold up the loop. So a failure or a leave only changes the context's own state. A
// *sweep* then visits what the context holds, one thing at a step, and applies to it whatever that
// state says by then. The call that begins a sweep does the first slice, which is all of it unless
// there are very many things.

#include <algorithm>

#include "mesh/protocol.hpp"

namespace convene::mesh {

void protocol::sweep_operations(context& ctx) {
  ctx.point_to_point.begin_sweep();
  ctx.streams.begin_sweep();
  if (!ctx.accept_queues.empty()) ctx.next_queue = ctx.accept_queues.begin()->first;
  begin_sweep(ctx);
}

void protocol::sweep_children(context& ctx) {
  ctx.children.begin_sweep();
  begin_sweep(ctx);
}

void protocol::begin_sweep(context& ctx) {
  if (is_linked<in_sweep>(ctx)) return;
  fresh_.push_front(ctx);
  if (!sweeping_) run_sweeps(false);
}

void protocol::sweep() {
  run_sweeps(true);
  collect_contexts();
}

void protocol::finish_sweeps() {
  while (behind_) run_sweeps(true);
}

/// The backlog is only for `sweep`, since it may destroy things that another caller is using.
void protocol::run_sweeps(bool with_backlog) {
  sweeping_ = true;
  for (int steps = 0; steps < limits_.slice; ++steps) {
    if (fresh_.empty()) {
      if (!with_backlog || !step_backlog()) break;
    } else if (context& ctx = fresh_.front(); !step(ctx)) {
      unlink<in_sweep>(ctx);
      mark_for_collection(ctx);
    }
  }
  backlog_.splice(with_backlog ? backlog_.begin() : backlog_.end(), fresh_);
  sweeping_ = false;
  behind_ = !backlog_.empty() || !contexts_.is_swept() || !dropped_.empty();
}

/// Returns false if there is no backlog.
bool protocol::step_backlog() {
  if (!backlog_.empty()) {
    fresh_.splice(fresh_.end(), backlog_, backlog_.begin());
    if (!step(fresh_.back())) {
      mark_for_collection(fresh_.back());
      fresh_.pop_back();
    }
  } else if (context* ctx = contexts_.next()) {
    behind_ = true;
    if (ctx->opened()) bring_up_to_date(*ctx);
  } else if (!dropped_.empty()) {
    send_queue::discard(dropped_.front());
  } else {
    return false;
  }
  return true;
}

void protocol::bring_up_to_date(context& ctx) {
  if (!behind_) return;
  if (ctx.parent != nullptr) {
    bring_up_to_date(*ctx.parent);
    if (!ctx.parent->children.is_swept()) inherit(ctx);
  }
  apply_losses(ctx);
}

void protocol::bring_up_to_date(operation& op) {
  if (!behind_ || op.ctx == nullptr) return;
  bring_up_to_date(*op.ctx);
  if (op.ctx == nullptr) return;
  if (op.point_to_point()) return check_point_to_point(op);
  for (const context::failing_range& range : op.ctx->failing) {
    if (op.sequence >= range.next && op.sequence < range.end)
      return fail_operation(op, error(range.cause), range.notify);
  }
}

/// Returns false if the context's sweep is over.
bool protocol::step(context& ctx) {
  if (!ctx.failing.empty()) {
    fail_next_collective(ctx);
  } else if (operation* op = ctx.point_to_point.next()) {
    check_point_to_point(*op);
  } else if (ctx.next_queue) {
    fail_next_acceptor(ctx);
  } else if (stream* s = ctx.streams.next()) {
    check_stream(*s);
  } else if (!ctx.watchers.empty() && ctx.ends_watches()) {
    make_runnable(ctx.watchers.front());
    finish(ctx.watchers.front());
  } else if (context* child = ctx.children.next()) {
    inherit(*child);
  } else {
    return (ctx.broken || ctx.left) && discard_next_unexpected(ctx);
  }
  return true;
}

/// Sends one `failed` frame for each run of collectives, since there may be very many.
void protocol::fail_next_collective(context& ctx) {
  context::failing_range& range = ctx.failing.front();
  const std::uint64_t sequence = std::max(range.next, ctx.first_live());
  operation* const op = sequence < range.end ? ctx.find(sequence) : nullptr;
  if (op == nullptr || sequence != range.next) {
    if (range.notify && range.unsent < range.next)
      send_failed(ctx, range.unsent, range.next, range.cause);
    range.unsent = op != nullptr ? sequence : sequence + 1;
  }
  range.next = sequence + 1;
  if (sequence >= range.end) ctx.failing.pop_front();
  if (op != nullptr) fail_operation(*op, error(range.cause), false);
}

void protocol::check_point_to_point(operation& op) {
  const context& ctx = *op.ctx;
  // A queued send leaves a tombstone in its place. Otherwise a later send, which the sweep has yet
  // to reach, could go out first and match its receive.
  const bool is_queued =
      !op.requests.empty() && op.requests.front().state == request::phase::queued;
  if (ctx.broken) return fail_operation(op, ctx.broken, is_queued);
  // A peer that sent its timestamp and then left has done its part, or it would have said so.
  if (ctx.of(op.peer).left ? op.own.timestamp == 0 : of(op.peer).disconnected)
    fail_operation(op, absence(ctx, op.peer), false);
}

/// Requires that no receive is posted on `ctx`. Returns false if it has no unexpected message left.
bool protocol::discard_next_unexpected(context& ctx) {
  if (ctx.tags.empty()) return false;
  list<unexpected_frame, in_queue>& queue = ctx.tags.begin()->second.unexpected;
  if (!queue.empty()) {
    return_credit(queue.front().peer, queue.front().head);
    release(queue.front());
  }
  if (queue.empty()) ctx.tags.erase(ctx.tags.begin());
  return true;
}

}  // namespace convene::mesh
