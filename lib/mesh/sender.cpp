#include "mesh/protocol.hpp"

namespace convene::mesh {
namespace {

// A larger eager send would be copied twice whenever its receive is late, as a user's often is.
constexpr std::size_t max_eager_send = std::size_t{64} << 10;

// From this size on, `expose` may prefer the ring. A smaller send is likely to be in a cache, from
// where a single copy is quicker.
constexpr std::size_t smallest_shared_send = std::size_t{2} << 20;

envelope envelope_of(const operation& op, std::uint64_t rts_id = 0) noexcept {
  return {.context_id = op.ctx->id, .sequence = op.sequence, .rts_id = rts_id, .sig = op.sig};
}

}  // namespace

void sender::send_from(operation& op, request& req, int rank, const buffer_cursor& data) {
  req.rank = rank;
  if (op.ctx == nullptr || op.sent_ahead) return;
  const int peer = op.ctx->ranks->peer_of(rank);
  if (fails_for_absent(op, req, peer)) return;
  peer_state& p = protocol_.peers[peer];
  op.check_sent = op.check_sent || peer == op.ctx->ranks->next();
  protocol_.peers.totals.count_sent(data.size());

  const std::size_t eager_limit =
      op.point_to_point() ? std::min(p.max_payload, max_eager_send) : p.max_payload;
  const bool exposed = expose(peer, op, data);
  if (exposed || data.size() > std::min(eager_limit, data.step_bytes()) ||
      !p.credit.covers(data.size())) {
    op.track(req, peer, data, request::phase::queued);
    return start_rts(op, req, exposed ? frame_type::single_copy_rts : frame_type::rts);
  }
  p.credit.spend(data.size());
  req.head = header(frame_type::eager, envelope_of(op), data.size());
  req.payload = nullptr;
  if (!data.is_contiguous() || !protocol_.peers.write_now(p, req.head, data.data())) {
    op.track(req, peer, data, request::phase::queued);
    enqueue(req);
  } else if (op.point_to_point()) {
    protocol_.operations.finish(op);
    protocol_.operations.make_runnable(op);
  }
}

void sender::send_rts(operation& op, agreement_request& req, int rank, std::size_t size) {
  req.rank = rank;
  if (op.ctx == nullptr) return;
  const int peer = op.ctx->ranks->peer_of(rank);
  if (fails_for_absent(op, req, peer)) return;
  op.track(req, peer, {nullptr, size}, request::phase::queued);
  start_rts(op, req, frame_type::rts);
}

/// Returns whether `peer` is absent. If so, `op` fails, unless it is a collective that must wait
/// for the frame that gives the cause. `req` then stays `posted`, so that `op` cannot succeed.
bool sender::fails_for_absent(operation& op, request& req, int peer) {
  if (!protocol_.peers.is_absent(*op.ctx, peer)) return false;
  op.track(req, peer, {}, request::phase::posted);
  protocol_.operations.fail_for_absent(op, peer);
  return true;
}

/// Exposes `data` for a single copy under the next RTS's id, and returns whether it did. A large
/// send or a broadcast with nothing else to move exposes only arena memory: the ring, where two
/// cores share the copying, is then faster than leaving it all to the receiver's system call.
bool sender::expose(int peer, const operation& op, const buffer_cursor& data) noexcept {
  link::remote_memory* const remote = protocol_.peers[peer].remote();
  if (remote == nullptr || op.exposes == operation::exposure::none || !data.is_contiguous())
    return false;
  const bool idle = op.point_to_point()
                        ? data.size() >= smallest_shared_send && !protocol_.receives.is_busy(peer)
                        : op.sig.kind == detail::op_kind::broadcast && op.requests.empty();
  return remote->expose(in_flight_.last_id(peer) + 1, data.peek(data.size()),
                        idle || op.exposes == operation::exposure::arena_only);
}

void sender::start_rts(const operation& op, request& req, frame_type type) {
  req.rts_id = ++in_flight_.last_id(req.peer);
  req.head = header(type, envelope_of(op, req.rts_id), sizeof req.buffer.size());
  req.payload = reinterpret_cast<const std::byte*>(&req.buffer.size());
  const bool written = protocol_.peers.write_now(protocol_.peers[req.peer], req.head, req.payload);
  written ? on_written(req) : enqueue(req);
}

void sender::enqueue(request& req) {
  protocol_.peers[req.peer].out.push(req);
  protocol_.peers.want_write(req.peer);
}

void sender::send_check(operation& op) {
  if (op.ctx == nullptr || std::exchange(op.check_sent, true)) return;
  peer_table& peers = protocol_.peers;
  const int next = op.ctx->ranks->next();
  if (peers.is_absent(*op.ctx, next)) return;
  peers.totals.count_sent(0);
  op.own.head = header(frame_type::check, envelope_of(op));
  if (peers.write_now(peers[next], op.own.head, nullptr)) return;
  op.track(op.own, next, {}, request::phase::queued);
  enqueue(op.own);
}

void sender::on_written(request& req) {
  peer_state& p = protocol_.peers[req.peer];
  req.owner->wrote_to_kernel |= p.rings == nullptr;
  if (is_rts(req.head.type)) {
    req.state = request::phase::rts_sent;
    // An offloaded collective gets a peer's agreement frames on the peer's RTS, not on this one.
    if (!req.owner->is_offloaded() || req.owner->point_to_point())
      in_flight_.add(req.peer, req.rts_id, req);
    return;
  }
  req.buffer.advance(req.head.length);
  if (req.buffer.remaining() > 0) return p.out.push_data(req, p.max_payload);
  if (req.state == request::phase::sending) in_flight_.erase(req.peer, req.rts_id);
  protocol_.operations.complete(req);
}

bool sender::on(int peer, frames::cts frame) {
  request* const req = find(peer, frame.rts_id);
  if (req == nullptr) return true;
  if (req->state != request::phase::rts_sent || req->owner->is_offloaded()) return false;
  // The offset is above 0 only if the receiver has read part of a single-copy message itself.
  const bool may_resume =
      req->head.type == frame_type::single_copy_rts && frame.offset < req->buffer.size();
  if (frame.offset > 0 && !may_resume) return false;
  cancel_exposure(*req);
  req->buffer.advance(frame.offset);
  req->state = request::phase::sending;
  protocol_.peers[peer].out.push_data(*req, protocol_.peers[peer].max_payload);
  protocol_.peers.want_write(peer);
  return true;
}

bool sender::on(int peer, frames::ats frame) {
  request* const req = find(peer, frame.rts_id);
  if (req == nullptr) return true;
  if (req->state != request::phase::rts_sent || req->head.type != frame_type::single_copy_rts)
    return false;
  in_flight_.erase(peer, frame.rts_id);
  protocol_.operations.complete(*req);
  return true;
}

bool sender::on(int peer, frames::receive_failed frame, const error& cause) {
  if (request* req = find(peer, frame.rts_id)) protocol_.operations.fail_with_peer(*req, cause);
  return true;
}

bool sender::cancel_exposure(request& req) noexcept {
  const bool awaits_answer =
      req.state == request::phase::queued || req.state == request::phase::rts_sent;
  if (!awaits_answer || req.head.type != frame_type::single_copy_rts) return true;
  link::remote_memory* const remote = protocol_.peers[req.peer].remote();
  return remote == nullptr || remote->cancel(req.rts_id);
}

/// A frame that has begun must be finished, so it is too late once the last frame has begun.
bool sender::try_withhold(request& req) noexcept {
  if (req.state == request::phase::posted) return true;
  const bool is_last_frame = !is_rts(req.head.type) && req.head.length == req.buffer.remaining();
  return !(is_last_frame && protocol_.peers[req.peer].out.has_begun(req)) && cancel_exposure(req);
}

void sender::cancel(request& req, const error& cause, bool notify) {
  peer_state& p = protocol_.peers[req.peer];
  cancel_exposure(req);
  if (p.out.has_begun(req)) {
    // The frame must be finished, so the queue takes a copy, which frees the caller's buffer.
    std::string payload(req.head.length, '\0');
    req.frame_payload().pack(payload.data(), payload.size());
    p.out.replace(req, req.head, std::move(payload));
  } else if (req.state == request::phase::queued) {
    // The peer has seen nothing of the message. A tombstone keeps later sends matching in order.
    if (req.head.type == frame_type::eager) p.credit.refund(req.head.length);
    if (notify && !p.disconnected && req.owner->point_to_point())
      p.out.replace(req, {frame_type::tombstone, req.head.fields}, core::encoded(cause));
    return;
  }
  if (!is_rts(req.head.type) && req.head.type != frame_type::data) return;
  in_flight_.erase(req.peer, req.rts_id);
  if (notify)
    protocol_.peers.send_control(req.peer, frames::send_failed{req.rts_id}, core::encoded(cause));
}

}  // namespace convene::mesh
