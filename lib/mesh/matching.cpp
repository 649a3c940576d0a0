// Incoming frames: dispatching them, and matching messages with receives.

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/failure.hpp"
#include "mesh/protocol.hpp"
#include "tensor/kernels.hpp"

namespace convene::mesh {
namespace {

using phase = request::phase;

bool carries_error(frame_type type) noexcept {
  return type == frame_type::tombstone || type == frame_type::send_failed ||
         type == frame_type::receive_failed || type == frame_type::failed ||
         type == frame_type::broken || type == frame_type::shrinking ||
         type == frame_type::shrink_failed;
}

bool is_message(frame_type type) noexcept {
  return type != frame_type::check && type != frame_type::status_query;
}

request* first_posted(match_queues& queues, int peer) noexcept {
  const auto found = std::find_if(queues.posted.begin(), queues.posted.end(),
                                  [peer](const request& req) { return req.peer == peer; });
  return found == queues.posted.end() ? nullptr : &*found;
}

error mismatch_between(int a, std::string_view a_did, int b, std::string_view b_did) {
  if (b < a) {
    std::swap(a, b);
    std::swap(a_did, b_did);
  }
  return error(errc::mismatch, fmt::format("rank {} {}, but rank {} {}", a, a_did, b, b_did),
               a == b ? std::vector{a} : std::vector{a, b});
}

}  // namespace

bool protocol::received(int peer, const link::frame_head& raw, const std::byte* payload) {
  if (of(peer).disconnected) return true;
  const bool well_formed = dispatch(peer, std::bit_cast<header>(raw), payload);
  if (!collectable_.empty()) collect_contexts();
  if (of(peer).quota_used <= limits_.quota || !well_formed) return well_formed;
  if (peer != rank_) return enforce_quota(peer);
  enforce_own_quota();
  return true;
}

bool protocol::dispatch(int peer, const header& head, const std::byte* payload) {
  peer_state& p = of(peer);
  error cause;
  if (carries_error(head.type) || (head.type == frame_type::stream_close && head.length > 0)) {
    if (head.length > core::encoder::max_error_bytes) return false;
    cause = core::decoder({reinterpret_cast<const char*>(payload), head.length}).get_error();
    if (!cause) return false;
  }
  std::uint64_t size = head.length;
  switch (head.type) {
    case frame_type::eager:
      p.spent += credit_for(head.length);
      return p.spent <= limits_.bytes && route({peer, head, size, payload, cause});
    case frame_type::rts:
      if (head.length != sizeof size || head.number <= p.last_rts_received) return false;
      p.last_rts_received = head.number;
      std::memcpy(&size, payload, sizeof size);
      return route({peer, head, size, nullptr, cause});
    case frame_type::check:
    case frame_type::status_query:
    case frame_type::tombstone:
      return head.point_to_point() == is_message(head.type) &&
             route({peer, head, 0, nullptr, cause});
    case frame_type::cts:
      return on_cts(peer, head);
    case frame_type::ats:
      return on_ats(peer, head);
    case frame_type::data:
      return on_data(peer, head, payload);
    case frame_type::ready:
    case frame_type::timestamp:
    case frame_type::done:
      return on_agreement(peer, head);
    case frame_type::credit:
      if (head.number > limits_.bytes - p.credit) return false;
      p.credit += head.number;
      return true;
    case frame_type::out_of_memory:
      p.loss = errc::limit_exceeded;
      return true;
    case frame_type::unreachable:
      return on_unreachable(peer, head, payload);
    case frame_type::open:
      return on_open(peer, head);
    case frame_type::stream_open:
      return on_stream_open(peer, head);
    case frame_type::stream_inline:
      if (head.uses_credit()) p.spent += credit_for(head.length);
      if (p.spent > limits_.bytes) return false;
      on_inline({peer, head, size, payload, cause});
      return true;
    case frame_type::stream_ack:
      on_ack(peer, head);
      return true;
    case frame_type::stream_close:
      on_stream_close(peer, head, cause);
      return true;
    default:
      return on_control(peer, head, payload, cause);
  }
}

std::byte* protocol::receive_buffer(int peer, const link::frame_head& raw) {
  const auto head = std::bit_cast<header>(raw);
  const request* req = nullptr;
  if (head.type == frame_type::data) {
    const auto found = of(peer).receiving.find(head.number);
    if (found != of(peer).receiving.end()) req = found->second;
  } else if (head.type == frame_type::eager && !head.point_to_point()) {
    // A user's receive must not match a partial message, which cancelling it would then lose.
    const context* ctx = find_context(peer, head.context_id);
    operation* op = ctx == nullptr ? nullptr : ctx->find(head.sequence);
    if (op != nullptr && agree(op->sig, head.sig)) req = first_posted(op->messages, peer);
  }
  const bool fits =
      req != nullptr && !req->owner->is_offloaded() && head.length <= req->size - req->moved;
  return fits ? req->target + req->moved : nullptr;
}

bool protocol::route(const incoming& frame) {
  const header& head = frame.head;
  context* const found = find_context(frame.peer, head.context_id);
  if (found == nullptr || found->left || found->broken) {
    return_credit(frame.peer, head);
    return head.context_id <= of(frame.peer).last_context_id;
  }
  context& ctx = *found;
  context::member& sender = ctx.of(frame.peer);
  if (head.point_to_point() && head.sequence >= stream::first_tag) {
    stream* const s = find_stream(frame.peer, head.sequence - stream::first_tag);
    s != nullptr && s->ctx == found ? match_or_queue(s->messages, frame)
                                    : return_credit(frame.peer, head);
    return true;
  }
  if (head.point_to_point()) {
    match_or_queue(ctx.tags[context::tag_key(frame.peer, head.sequence)], frame);
    ctx.erase_if_empty(frame.peer, head.sequence);
    return true;
  }

  sender.started = std::max(sender.started, head.sequence + 1);
  operation* op = ctx.find(head.sequence);
  if (op != nullptr && check_signature(*op, frame.peer, head)) {
    if (is_message(head.type)) match_or_queue(op->messages, frame);
  } else if (head.sequence >= ctx.started && !ctx.prefailed.find(head.sequence)) {
    queue_unexpected(ctx.unexpected[head.sequence], frame);
  } else {
    if (head.type == frame_type::status_query) send_status(ctx, frame.peer);
    return_credit(frame.peer, head);
  }
  return true;
}

void protocol::send_status(const context& ctx, int peer) {
  // A peer that asks without ever reading must not fill the send queue.
  if (!ctx.opened() || of(peer).out.controls_held() > limits_.quota) return;
  send_control(peer, {.type = frame_type::status, .context_id = ctx.id, .sequence = ctx.started});
}

/// Compares the signatures, and returns whether they agree. If not, it breaks the context.
bool protocol::check_signature(operation& op, int peer, const header& head) {
  if (!agree(op.sig, head.sig)) {
    const group& ranks = *op.ctx->ranks;
    fail_context(*op.ctx, mismatch_between(ranks.rank(), "called " + to_string(op.sig),
                                           ranks.rank_of(peer), "called " + to_string(head.sig)));
    return false;
  }
  if (head.type == frame_type::status_query) send_status(*op.ctx, peer);
  if (peer == op.ctx->ranks->previous() && !std::exchange(op.check_received, true))
    make_runnable(op);
  return true;
}

void protocol::adopt_unexpected(operation& op, context& ctx) {
  auto entry = ctx.unexpected.extract(ctx.unexpected.begin());
  list<unexpected_frame, in_queue>& queue = entry.mapped();
  while (!queue.empty()) {
    unexpected_frame& waiting = queue.front();
    queue.pop_front();
    if (op.ctx != nullptr && check_signature(op, waiting.peer, waiting.head) &&
        is_message(waiting.head.type)) {
      op.messages.unexpected.push_back(waiting);
    } else {
      return_credit(waiting.peer, waiting.head);
      release(waiting);
    }
  }
}

void protocol::match_or_queue(match_queues& queues, const incoming& frame) {
  if (request* req = first_posted(queues, frame.peer)) {
    unlink<in_queue>(*req);
    match(*req, frame);
  } else {
    queue_unexpected(queues.unexpected, frame);
  }
}

void protocol::match_unexpected(request& req, unexpected_frame& waiting) {
  unlink<in_queue>(waiting);
  match(req, {waiting.peer, waiting.head, waiting.size, waiting.payload(), waiting.failure});
  release(waiting);
}

void protocol::match(request& req, const incoming& frame) {
  operation& op = *req.owner;
  const header& head = frame.head;
  return_credit(frame.peer, head);
  if (frame.failure) {
    fail_operation(op, frame.failure, false);
  } else if (frame.size != req.size || !agree(op.sig, head.sig) ||
             (op.is_offloaded() && head.type != frame_type::rts)) {
    const error cause =
        mismatch_between(req.rank, "sends " + name_amount(head.sig, frame.size),
                         op.ctx->ranks->rank(), "expects " + name_amount(op.sig, req.size));
    if (!op.point_to_point()) return fail_context(*op.ctx, cause);
    if (head.type == frame_type::rts) {
      send_control(frame.peer, {.type = frame_type::receive_failed, .number = head.number},
                   encoded(cause));
    }
    fail_operation(op, cause, false);
  } else if (head.type == frame_type::eager) {
    deliver(req, {frame.payload, head.length});
    complete(req);
  } else if (is_absent(*op.ctx, frame.peer)) {
    fail_for_absent(op, frame.peer);
  } else {
    req.head.number = head.number;
    of(frame.peer).receiving.emplace(head.number, &req);
    if (op.is_offloaded()) {
      req.state = phase::matched;
      make_runnable(op);
    } else if (!head.is_single_copy() || !begin_read(req)) {
      send_cts(req);
    }
  }
}

void protocol::send_cts(request& req) {
  req.state = phase::cts_sent;
  send_control(req.peer,
               {.type = frame_type::cts, .sequence = req.moved, .number = req.head.number});
}

void protocol::deliver(request& req, std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  std::byte* place = req.target + req.moved;
  if ((req.sink == nullptr || !req.sink->consume(req, bytes)) && place != bytes.data()) {
    kernels::copy(place, bytes, req.owner->bypass_cache && req.sink == nullptr);
  }
  req.moved += bytes.size();
  traffic_.bytes_received.add(bytes.size());
}

bool protocol::on_cts(int peer, const header& head) {
  peer_state& p = of(peer);
  const auto found = p.sending.find(head.number);
  if (found == p.sending.end()) return true;  // The send has failed meanwhile.
  request& req = *found->second;
  if (req.state != phase::rts_sent || req.owner->is_offloaded()) return false;
  if (head.sequence > 0 && (!req.head.is_single_copy() || head.sequence >= req.size)) return false;
  cancel_exposure(req);
  req.moved = head.sequence;
  req.state = phase::sending;
  p.out.push_data(req, p.max_payload);
  want_write(peer);
  return true;
}

bool protocol::on_data(int peer, const header& head, const std::byte* payload) {
  peer_state& p = of(peer);
  const auto found = p.receiving.find(head.number);
  if (found == p.receiving.end()) return true;  // The receive has failed meanwhile.
  request& req = *found->second;
  if (req.state != phase::cts_sent) return false;
  if (head.length != std::min<std::uint64_t>(p.max_payload, req.size - req.moved)) return false;
  deliver(req, {payload, head.length});
  if (req.moved == req.size) {
    p.receiving.erase(found);
    complete(req);
  }
  return true;
}

void protocol::queue_unexpected(list<unexpected_frame, in_queue>& queue, const incoming& frame) {
  const std::size_t stored = unexpected_frame::stored_for(frame.head);
  auto* waiting = new (pool_.allocate(sizeof(unexpected_frame) + stored)) unexpected_frame;
  unexpected_.push_back(*waiting);
  waiting->head = frame.head;
  waiting->peer = frame.peer;
  waiting->size = frame.size;
  waiting->failure = frame.failure;
  const std::size_t bulk = frame.head.uses_credit() ? 0 : stored / quota_charge::bytes;
  waiting->charge =
      quota_charge(of(frame.peer).quota_used, quota_charge::weight_with(frame.failure) + bulk);
  if (stored > 0) std::memcpy(waiting->payload(), frame.payload, stored);
  if (frame.head.type == frame_type::rts)
    of(frame.peer).unexpected_rts.emplace(frame.head.number, waiting);
  queue.push_back(*waiting);
}

void protocol::release(unexpected_frame& waiting) noexcept {
  if (waiting.head.type == frame_type::rts)
    of(waiting.peer).unexpected_rts.erase(waiting.head.number);
  const std::size_t size = sizeof(unexpected_frame) + waiting.stored();
  waiting.~unexpected_frame();
  pool_.deallocate(&waiting, size);
}

void protocol::discard_all(list<unexpected_frame, in_queue>& queue) {
  while (!queue.empty()) {
    return_credit(queue.front().peer, queue.front().head);
    release(queue.front());
  }
}

/// Credit goes back in batches, so that it adds few frames.
void protocol::return_credit(int peer, const header& head) {
  if (!head.uses_credit()) return;
  peer_state& p = of(peer);
  p.freed += credit_for(head.length);
  if (p.freed < limits_.bytes / 4) return;
  p.spent -= p.freed;
  send_control(peer, {.type = frame_type::credit, .number = std::exchange(p.freed, 0)});
}

}  // namespace convene::mesh
