#include <algorithm>

#include "core/failure.hpp"
#include "mesh/protocol.hpp"

namespace convene::mesh {
namespace {

bool is_message(frame_type type) noexcept {
  return type != frame_type::check && type != frame_type::status_query;
}

/// The first posted receive, or unexpected frame, in `queue` that is from `peer`.
template <class T>
T* first_from(int peer, list<T, in_queue>& queue) noexcept {
  const auto found = std::ranges::find(queue, peer, &T::peer);
  return found == queue.end() ? nullptr : &*found;
}

/// The peer whose unexpected message with `tag` came first, or `any_peer` if there is none.
int oldest_sender(const context& ctx, std::uint64_t tag) noexcept {
  const unexpected_frame* oldest = nullptr;
  for (const int peer : ctx.ranks->peers()) {
    const auto queues = ctx.tags.find(context::tag_key(peer, tag));
    if (queues == ctx.tags.end() || queues->second.unexpected.empty()) continue;
    const unexpected_frame& first = queues->second.unexpected.front();
    if (oldest == nullptr || first.arrival < oldest->arrival) oldest = &first;
  }
  return oldest != nullptr ? oldest->peer : any_peer;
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

void matcher::receive_into(operation& op, request& req, int rank, const buffer_cursor& data,
                           consumer* sink) {
  req.rank = rank;
  req.sink = sink;
  if (op.ctx == nullptr) return;
  context& ctx = *op.ctx;
  if (rank == any_rank) [[unlikely]] {
    op.peer = oldest_sender(ctx, op.sequence);
    if (op.peer == any_peer) return post_for_any(op, req, data);
    rank = req.rank = ctx.ranks->rank_of(op.peer);
  }
  const int peer = ctx.ranks->peer_of(rank);
  op.track(req, peer, data, request::phase::posted);

  match_queues& queues = op.on_stream != nullptr ? op.on_stream->messages
                         : op.point_to_point()   ? ctx.tags[context::tag_key(peer, op.sequence)]
                                                 : op.messages;
  if (unexpected_frame* waiting = first_from(peer, queues.unexpected)) {
    unlink<in_queue>(*waiting);
    match(req, {peer, waiting->head, waiting->size, waiting->payload(), waiting->failure});
    protocol_.unexpected.release(*waiting);
    if (op.point_to_point()) ctx.erase_if_empty(peer, op.sequence);
    return;
  }
  queues.posted.push_back(req);
  op.posted_order = ++last_posted_;
  if (protocol_.peers.is_absent(ctx, peer)) protocol_.operations.fail_for_absent(op, peer);
}

void matcher::post_for_any(operation& op, request& req, const buffer_cursor& data) {
  op.track(req, any_peer, data, request::phase::posted);
  op.ctx->tags[context::tag_key(any_peer, op.sequence)].posted.push_back(req);
  op.posted_order = ++last_posted_;
  protocol_.operations.fail_if_all_absent(op);
}

/// Moves the first receive from `any_peer` to the front of `queues`, which are for `peer` and
/// `tag`, unless a receive there is older.
void matcher::promote_any(context& ctx, match_queues& queues, int peer,
                          std::uint64_t tag) noexcept {
  const auto for_any = ctx.tags.find(context::tag_key(any_peer, tag));
  if (for_any == ctx.tags.end() || for_any->second.posted.empty()) return;
  request& req = for_any->second.posted.front();
  if (!queues.posted.empty() && queues.posted.front().owner->posted_order < req.owner->posted_order)
    return;
  unlink<in_queue>(req);
  ctx.erase_if_empty(any_peer, tag);
  req.peer = req.owner->peer = peer;
  req.rank = ctx.ranks->rank_of(peer);
  queues.posted.push_front(req);
}

request* matcher::find_posted(int peer, const envelope& to) noexcept {
  // A user's receive must not match a partly read message, which cancelling the receive would lose.
  const context* ctx = to.point_to_point() ? nullptr : protocol_.contexts.find(peer, to.context_id);
  operation* op = ctx == nullptr ? nullptr : ctx->collectives.find(to.sequence);
  return op != nullptr && agree(op->sig, to.sig) ? first_from(peer, op->messages.posted) : nullptr;
}

bool matcher::on(int peer, const header& head, const std::byte* payload, const error& cause) {
  const envelope& to = head.fields;
  std::uint64_t size = 0;
  if (head.type == frame_type::eager) {
    size = head.length;
    if (!protocol_.peers[peer].credit.charge_peer(head)) return false;
  } else if (is_rts(head.type)) {
    if (head.length != sizeof size || to.rts_id <= last_rts_ids_[peer]) return false;
    last_rts_ids_[peer] = to.rts_id;
    std::memcpy(&size, payload, sizeof size);
  } else if (to.point_to_point() != is_message(head.type)) {
    return false;
  }
  context* const ctx = protocol_.contexts.find(peer, to.context_id);
  if (ctx == nullptr || !ctx->takes_messages()) {
    protocol_.peers.return_credit(peer, head);
    protocol_.peers.release_notices(peer);  // It may be waiting for this rank's `leave`.
    return protocol_.contexts.has_opened(peer, to.context_id);
  }
  route(*ctx, {peer, head, size, payload, cause});
  return true;
}

void matcher::route(context& ctx, const incoming& frame) {
  const envelope& to = frame.head.fields;
  const int peer = frame.peer;
  if (to.point_to_point() && to.sequence >= stream::first_tag) {
    stream* const s = protocol_.streams.find(peer, to.sequence - stream::first_tag);
    return s != nullptr && s->ctx == &ctx ? match_or_queue(s->messages, frame)
                                          : protocol_.peers.return_credit(peer, frame.head);
  }
  if (to.point_to_point()) {
    match_queues& queues = ctx.tags[context::tag_key(peer, to.sequence)];
    if (ctx.tags.size() > 1) promote_any(ctx, queues, peer, to.sequence);
    match_or_queue(queues, frame);
    return ctx.erase_if_empty(peer, to.sequence);
  }

  ctx.of(peer).started = std::max(ctx.of(peer).started, to.sequence + 1);
  operation* op = ctx.collectives.find(to.sequence);
  if (op != nullptr && check_signature(*op, peer, frame.head)) {
    if (!is_message(frame.head.type)) return;
    op->one_step != nullptr ? protocol_.one_steps.on(*op, frame)
                            : match_or_queue(op->messages, frame);
  } else if (to.sequence >= ctx.collectives.started() && !ctx.prefailed.find(to.sequence)) {
    protocol_.unexpected.add(ctx.unexpected[to.sequence], frame);
  } else {
    if (frame.head.type == frame_type::status_query) protocol_.queries.answer(ctx, peer, nullptr);
    protocol_.peers.return_credit(peer, frame.head);
  }
}

/// Returns whether the frame's signature agrees with `op`'s, and breaks the context if not. A frame
/// that agrees is answered if it is a status query, and counts as the previous rank's check if it
/// is from that rank.
bool matcher::check_signature(operation& op, int peer, const header& head) {
  if (const signature theirs = head.fields.sig; !agree(op.sig, theirs)) {
    const group& ranks = *op.ctx->ranks;
    protocol_.failures.fail_context(
        *op.ctx, mismatch_between(ranks.rank(), "called " + to_string(op.sig), ranks.rank_of(peer),
                                  "called " + to_string(theirs)));
    return false;
  }
  if (head.type == frame_type::status_query) protocol_.queries.answer(*op.ctx, peer, &op);
  if (peer == op.ctx->ranks->previous() && !std::exchange(op.check_received, true))
    protocol_.operations.make_runnable(op);
  return true;
}

void matcher::adopt_unexpected(operation& op, context& ctx) {
  auto entry = ctx.unexpected.extract(ctx.unexpected.begin());
  for (unexpected_store::queue& queue = entry.mapped(); !queue.empty();) {
    unexpected_frame& waiting = queue.front();
    queue.pop_front();
    if (op.ctx != nullptr && check_signature(op, waiting.peer, waiting.head) &&
        is_message(waiting.head.type)) {
      op.messages.unexpected.push_back(waiting);
    } else {
      protocol_.unexpected.discard(waiting);
    }
  }
}

void matcher::match_or_queue(match_queues& queues, const incoming& frame) {
  request* const req = first_from(frame.peer, queues.posted);
  if (req == nullptr) return protocol_.unexpected.add(queues.unexpected, frame);
  unlink<in_queue>(*req);
  match(*req, frame);
}

void matcher::match(request& req, const incoming& frame) {
  operation& op = *req.owner;
  const header& head = frame.head;
  protocol_.peers.return_credit(frame.peer, head);
  if (frame.failure) {
    protocol_.operations.fail_now(op, frame.failure, false);
  } else if (frame.size != req.buffer.size() || !agree(op.sig, head.fields.sig) ||
             (op.is_offloaded() && !is_rts(head.type))) {
    fail_mismatch(req, frame);
  } else if (head.type == frame_type::eager) {
    protocol_.receives.deliver(req, {frame.payload, head.length});
    protocol_.operations.complete(req);
  } else if (protocol_.peers.is_absent(*op.ctx, frame.peer)) {
    protocol_.operations.fail_for_absent(op, frame.peer);
  } else {
    protocol_.receives.answer_rts(req, head);
  }
}

void matcher::fail_mismatch(request& req, const incoming& frame) {
  operation& op = *req.owner;
  const envelope& theirs = frame.head.fields;
  const error cause =
      mismatch_between(req.rank, "sends " + name_amount(theirs.sig, frame.size),
                       op.ctx->ranks->rank(), "expects " + name_amount(op.sig, req.buffer.size()));
  if (!op.point_to_point()) return protocol_.failures.fail_context(*op.ctx, cause);
  if (is_rts(frame.head.type))
    protocol_.peers.send_control(frame.peer, frames::receive_failed{theirs.rts_id},
                                 core::encoded(cause));
  protocol_.operations.fail_now(op, cause, false);
}

}  // namespace convene::mesh
