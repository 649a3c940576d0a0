// Failing operations and contexts, for a cause that arises here or on another rank.

#include "core/failure.hpp"

#include <algorithm>

#include "mesh/protocol.hpp"

namespace convene::mesh {
namespace {

using phase = request::phase;
using offload_state = operation::offload_state;

bool is_last_frame(const request& send) noexcept {
  return send.head.type != frame_type::rts && send.moved + send.head.length == send.size;
}

}  // namespace

void protocol::fail(operation& op, const error& cause) {
  if (op.ctx == nullptr) return;
  if (op.point_to_point() && !op.requests.empty()) {
    request& req = op.requests.front();
    // A last frame that has begun must be finished, and then its receive will succeed. A receive
    // that has released a single-copy message has succeeded already.
    if ((of(req.peer).out.has_begun(req) && is_last_frame(req)) || !cancel_exposure(req)) {
      cancel_request(req, cause, false);
      rely_on_queued(req.peer);
      complete(req);
      return;
    }
  }
  context& ctx = *op.ctx;
  fail_operation(op, cause, true);
  if (op.point_to_point()) bound_controls(ctx, op.peer);
  if (!op.collective()) return;
  for (const int peer : ctx.ranks->peers()) bound_controls(ctx, peer);
}

/// Set `notify` if the other ranks would not otherwise learn of the failure.
void protocol::fail_operation(operation& op, const error& cause, bool notify) {
  context& ctx = *op.ctx;
  op.failure = cause;
  const bool uses_commit =
      op.offload == offload_state::uncommitted || op.offload == offload_state::committed;
  while (!op.requests.empty())
    cancel_request(op.requests.front(), op.failure, uses_commit || (notify && op.point_to_point()));
  finish(op);
  make_runnable(op);
  if (op.point_to_point()) {
    ctx.erase_if_empty(op.peer, op.sequence);
  } else if (notify && op.collective()) {
    send_failed(ctx, op.sequence, op.sequence + 1, op.failure);
  } else if (notify && op.sig.kind == detail::op_kind::shrink && op.failure != errc::closed) {
    // A rank that is closing sends nothing here, so that the others go on without it.
    send_control_to_all(ctx,
                        {.type = frame_type::shrink_failed, .number = ctx.shrink->number.attempt},
                        encoded(op.failure));
  }
  if (op.offload == offload_state::committed) abort_committed(ctx, op.failure);
}

void protocol::cancel_request(request& req, const error& cause, bool notify) {
  if (req.state == phase::cts_sent || req.state == phase::reading || req.state == phase::matched) {
    of(req.peer).receiving.erase(req.head.number);
    if (notify && req.owner->point_to_point())
      send_control(req.peer, {.type = frame_type::receive_failed, .number = req.head.number},
                   encoded(cause));
  } else if (req.state != phase::posted) {
    cancel_send(req, cause, notify);
  }
  req.state = phase::idle;
  unlink<in_queue>(req);
  unlink<in_owner>(req);
}

void protocol::cancel_send(request& req, const error& cause, bool notify) {
  peer_state& p = of(req.peer);
  cancel_exposure(req);
  if (p.out.has_begun(req)) {
    p.out.replace(req, req.head, {reinterpret_cast<const char*>(req.payload), req.head.length});
  } else if (req.state == phase::queued) {
    // The peer has seen nothing of it.
    if (req.head.type == frame_type::eager) p.credit += credit_for(req.head.length);
    header tombstone = req.head;
    tombstone.type = frame_type::tombstone;
    tombstone.detail = 0;
    if (notify && !p.disconnected && req.owner->point_to_point())
      p.out.replace(req, tombstone, encoded(cause));
    return;
  }
  if (req.head.type != frame_type::rts && req.head.type != frame_type::data) return;
  p.sending.erase(req.head.number);
  if (notify)
    send_control(req.peer, {.type = frame_type::send_failed, .number = req.head.number},
                 encoded(cause));
}

void protocol::fail_collectives(context& ctx, std::uint64_t first, std::uint64_t end,
                                const error& cause, bool notify) {
  const std::uint64_t next = std::max(first, ctx.first_live());
  if (next < std::min(end, ctx.started)) {
    ctx.failing.push_back({next, std::min(end, ctx.started), next, cause, notify});
    begin_sweep(ctx);
  }
  discard_unexpected(ctx, first, end);
}

void protocol::discard_unexpected(context& ctx, std::uint64_t first, std::uint64_t end) {
  for (auto it = ctx.unexpected.lower_bound(first);
       it != ctx.unexpected.end() && (it->first < end || end == context::endless);) {
    discard_all(it->second);
    it = ctx.unexpected.erase(it);
  }
}

void protocol::send_failed(context& ctx, std::uint64_t first, std::uint64_t end,
                           const error& cause) {
  // The code alone proves nothing: a plan, a hook or a backend may pass on another group's loss.
  const std::uint8_t is_loss = ctx.known_loss() && (cause == errc::peer_lost ||
                                                    cause.message() == ctx.known_loss().message())
                                   ? 1
                                   : 0;
  send_control_to_all(
      ctx,
      {.type = frame_type::failed, .detail = is_loss, .sequence = first, .number = end - first},
      encoded(cause));
}

/// Every member forwards a `broken` frame, in case the first dies before it has notified them all.
void protocol::send_broken(const context& ctx) {
  if (!ctx.active()) return;
  send_control_to_all(
      ctx, {.type = frame_type::broken, .detail = static_cast<std::uint8_t>(ctx.aborted ? 1 : 0)},
      encoded(ctx.aborted ? ctx.aborted : ctx.broken));
}

void protocol::fail_context(context& ctx, const error& cause, bool notify) {
  if (ctx.broken) return;
  ctx.broken = cause;
  // This goes before any agreement request fails, so that a peer's errors all give one cause.
  if (notify) send_broken(ctx);
  fail_collectives(ctx, 0, context::endless, ctx.broken, false);
  ctx.prefailed.clear();
  sweep_operations(ctx);
}

/// One `broken` frame covers the lanes beneath `ctx` too, if this rank can still send on `ctx`.
void protocol::abort_tree(context& ctx, const error& cause, bool notify) {
  if (ctx.aborted) return;
  ctx.aborted = cause;
  aborted_group_ |= &ctx.root() == &ctx;
  if (notify) send_broken(ctx);
  fail_context(ctx, cause, false);
  while (!ctx.committed.empty()) fail_operation(ctx.committed.front(), ctx.aborted, false);
  ctx.children_notify = notify && !ctx.active();
  sweep_children(ctx);
}

void protocol::abort(context& ctx, const error& cause) {
  bring_up_to_date(ctx);
  const error& loss = ctx.known_loss();
  if (loss && cause == errc::aborted) {
    abort_tree(ctx,
               error(cause.code(), fmt::format("{}, after {}", cause.message(), loss.message()),
                     {cause.ranks().begin(), cause.ranks().end()}));
  } else {
    abort_tree(ctx, cause);
  }
  collect_contexts();
}

/// For an operation that needs an absent peer. If that peer started this collective and then left,
/// the collective has failed somewhere, and the frame that says why is on its way.
void protocol::fail_for_absent(operation& op, int peer) {
  if (op.point_to_point() || !op.ctx->of(peer).left)
    fail_operation(op, absence(*op.ctx, peer), true);
}

bool protocol::on_control(int peer, const header& head, const std::byte* payload,
                          const error& cause) {
  if (head.type == frame_type::send_failed || head.type == frame_type::receive_failed) {
    on_request_failed(peer, head, cause);
    return true;
  }
  if (head.type > frame_type::leave || head.context_id > of(peer).last_context_id) return false;
  context* const found = find_context(peer, head.context_id);
  if (found == nullptr) return true;

  context& ctx = *found;
  if (ctx.opened()) bring_up_to_date(ctx);  // So that the first cause stands.
  context::member& sender = ctx.of(peer);
  if (head.type == frame_type::vote || head.type == frame_type::shrink_failed)
    return on_shrink_frame(ctx, peer, head, payload, cause);
  if (head.type == frame_type::status) {
    sender.started = std::max(sender.started, head.sequence);
  } else if (head.type == frame_type::shrinking || head.type == frame_type::excluded) {
    on_shrink_control(ctx, peer, head, cause);
  } else if (head.type == frame_type::leave) {
    if (head.detail != 0) on_shrink_control(ctx, peer, head, cause);
    on_leave(ctx, peer, head.sequence);
  } else if (head.type == frame_type::broken) {
    head.detail != 0 ? abort_tree(ctx, cause) : fail_context(ctx, cause);
    if (!ctx.opened()) {
      ctx.charge = quota_charge(of(peer).quota_used, quota_charge::weight_of_context(size()) +
                                                         quota_charge::weight_with(ctx.broken) - 1);
    }
  } else if (!ctx.left && !ctx.broken) {
    const std::uint64_t end = head.sequence + head.number;
    if (end < head.sequence) return false;
    sender.started = std::max(sender.started, end);
    if (head.detail != 0) ctx.record_loss(cause);
    ctx.prefailed.add(std::max(head.sequence, ctx.started), end, cause, of(peer).quota_used);
    fail_collectives(ctx, head.sequence, end, cause, false);
  }
  return true;
}

void protocol::on_request_failed(int peer, const header& head, const error& cause) {
  peer_state& p = of(peer);
  auto& requests = head.type == frame_type::receive_failed ? p.sending : p.receiving;
  if (const auto req = requests.find(head.number); req != requests.end()) {
    operation& op = *req->second->owner;
    if (op.offload == offload_state::committed && req->second->timestamp == 0)
      op.offload = offload_state::rolled_back;
    fail_operation(op, cause, false);
  } else if (const auto rts = p.unexpected_rts.find(head.number);
             rts != p.unexpected_rts.end() && head.type == frame_type::send_failed) {
    rts->second->failure = cause;
    rts->second->charge = quota_charge(p.quota_used, quota_charge::weight_with(cause));
  }
}

}  // namespace convene::mesh
