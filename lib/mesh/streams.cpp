// Streams: opening, accepting and closing them, and their inline messages.

#include <algorithm>
#include <bit>

#include "core/failure.hpp"
#include "mesh/protocol.hpp"

namespace convene::mesh {
namespace {

accept_queue* find_queue(context& ctx, const stream_topic& topic, int peer) noexcept {
  const auto found = ctx.accept_queues.find({topic, peer});
  return found == ctx.accept_queues.end() ? nullptr : &found->second;
}

void erase_if_empty(context& ctx, const stream_topic& topic, int peer) noexcept {
  const auto found = ctx.accept_queues.find({topic, peer});
  if (found != ctx.accept_queues.end() && found->second.empty()) ctx.accept_queues.erase(found);
}

void leave_queues(stream& s) noexcept {
  unlink<in_queue>(s);
  unlink<in_any_peers>(s);
  if (s.ctx == nullptr || s.ctx->accept_queues.empty()) return;
  erase_if_empty(*s.ctx, s.topic, s.peer);
  erase_if_empty(*s.ctx, s.topic, any_peer);
}

stream_acceptor* first_acceptor(context& ctx, const stream_topic& topic, int peer) noexcept {
  stream_acceptor* first = nullptr;
  for (const int from : {peer, any_peer}) {
    accept_queue* queue = find_queue(ctx, topic, from);
    if (queue == nullptr || queue->acceptors.empty()) continue;
    if (first == nullptr || queue->acceptors.front().order < first->order)
      first = &queue->acceptors.front();
  }
  return first;
}

/// The oldest stream of a simultaneous open that only one end has opened, if that end is `ours`.
stream* half_open(context& ctx, const stream_topic& topic, int peer, bool ours) noexcept {
  accept_queue* queue = topic.is_simultaneous() ? find_queue(ctx, topic, peer) : nullptr;
  if (queue == nullptr || queue->streams.empty()) return nullptr;
  return (queue->streams.front().key == 0) == ours ? &queue->streams.front() : nullptr;
}

}  // namespace

stream& protocol::make_stream(context& ctx, int peer, const stream_topic& topic) {
  auto& s = pool_.make<stream>();
  streams_.push_back(s);
  ctx.streams.push_back(s);
  s.ctx = &ctx;
  s.peer = peer;
  s.topic = topic;
  return s;
}

void protocol::learn_key(stream& s, std::uint64_t key) {
  s.key = key;
  of(s.peer).streams.emplace(key, &s);
}

stream* protocol::find_stream(int peer, std::uint64_t key) noexcept {
  const auto found = of(peer).streams.find(key);
  return found == of(peer).streams.end() ? nullptr : found->second;
}

stream& protocol::open_stream(context& ctx, int rank, const stream_topic& topic) {
  const int peer = ctx.ranks->peer_of(rank);
  stream* const matched = half_open(ctx, topic, peer, false);
  stream& s = matched != nullptr ? *matched : make_stream(ctx, peer, topic);
  const std::uint64_t id = of(peer).last_stream_opened + 1;
  s.address = 2 * id;
  claim(s);
  if (ctx.broken || ctx.left) {
    detach(s, ctx.why_unusable());
  } else if (!is_absent(ctx, peer)) {
    of(peer).last_stream_opened = id;  // Only now, since the peer allows no gap in the ids.
    if (!topic.is_simultaneous()) learn_key(s, s.address + 1);
    if (s.key == 0) ctx.accept_queues[{topic, peer}].streams.push_back(s);
    const header head{.type = frame_type::stream_open,
                      .detail = static_cast<std::uint8_t>(topic.kind),
                      .context_id = ctx.id,
                      .sequence = topic.number,
                      .number = id};
    if (peer != rank_) {
      send_control(peer, head);
    } else {
      // An acceptor for any peer fails once the other ranks have gone, so a `stream_open` from this
      // rank to itself must not be in transit then.
      received(peer, std::bit_cast<link::frame_head>(head), nullptr);
    }
  }
  return s;
}

stream& protocol::open_substream(stream& parent) {
  context& ctx = *parent.ctx;
  stream& s =
      open_stream(ctx, ctx.ranks->rank_of(parent.peer), {topic_kind::substream, parent.address});
  parent.substreams.push_back(s);
  if (parent.ended) end_stream(s, parent.ended);
  return s;
}

stream* protocol::accept_substream(stream& parent) {
  const auto s = std::ranges::find(parent.substreams, false, &stream::claimed);
  if (s == parent.substreams.end()) return nullptr;
  claim(*s);
  return &*s;
}

void protocol::claim(stream& s) {
  leave_queues(s);
  s.claimed = true;
  s.charge = {};
  if (!s.ended && is_absent(*s.ctx, s.peer)) s.ended = absence(*s.ctx, s.peer);
}

void protocol::accept_stream(stream_acceptor& acceptor, context& ctx, int rank,
                             const stream_topic& topic) {
  acceptor.topic = topic;
  acceptor.peer = rank == any_peer ? any_peer : ctx.ranks->peer_of(rank);
  // A broken context's sweep may have discarded the older streams already.
  if (accept_queue* queue = ctx.broken ? nullptr : find_queue(ctx, topic, acceptor.peer);
      queue != nullptr && !(queue->streams.empty() && queue->any_streams.empty())) {
    acceptor.accepted =
        acceptor.peer == any_peer ? &queue->any_streams.front() : &queue->streams.front();
    return claim(*acceptor.accepted);
  }
  acceptor.failure = why_unacceptable(acceptor, ctx);
  if (acceptor.failure) return;
  acceptor.order = ++last_acceptor_;
  ctx.accept_queues[{topic, acceptor.peer}].acceptors.push_back(acceptor);
}

/// Why no stream can come for the acceptor any more; empty if one can.
error protocol::why_unacceptable(const stream_acceptor& acceptor, const context& ctx) const {
  if (ctx.broken) return ctx.broken;
  if (acceptor.peer != any_peer)
    return is_absent(ctx, acceptor.peer) ? absence(ctx, acceptor.peer) : error();
  int last = any_peer;
  for (const int peer : ctx.ranks->peers()) {
    if (peer == rank_) continue;
    if (acceptor.outlasts_peers || !is_absent(ctx, peer)) return {};
    if (last == any_peer || !ctx.of(peer).left) last = peer;
  }
  return last == any_peer ? error() : absence(ctx, last);
}

void protocol::cancel_accept(stream_acceptor& acceptor, context& ctx) noexcept {
  unlink<in_queue>(acceptor);
  erase_if_empty(ctx, acceptor.topic, acceptor.peer);
}

void protocol::send_inline(stream& s, std::string_view message, std::uint64_t label) {
  if (s.ended) return;
  traffic_.count_sent(message.size());
  send_control(s.peer, {.type = frame_type::stream_inline, .sequence = label, .number = s.address},
               message);
}

void protocol::send_inline_on_credit(stream& s, std::string_view message, std::uint64_t label) {
  of(s.peer).credit -= credit_for(message.size());
  traffic_.count_sent(message.size());
  send_control(
      s.peer,
      {.type = frame_type::stream_inline, .detail = 1, .sequence = label, .number = s.address},
      message);
}

void protocol::pop_inline(stream& s) {
  return_credit(s.peer, s.inlines.front().head);
  release(s.inlines.front());
}

void protocol::watch_flush(stream& s, flush_watch& watch) noexcept {
  watch.on = &s;
  watch.mark = of(s.peer).out.controls_queued();
  watch.flushed = is_flushed(s);
  if (watch.flushed || s.ended) return;
  of(s.peer).flush_watches.push_back(watch);
  s.watches.push_back(watch);
}

void protocol::end_flush_watches(peer_state& p) noexcept {
  while (!p.flush_watches.empty() && p.flush_watches.front().mark <= p.out.controls_gone()) {
    p.flush_watches.front().flushed = true;
    make_runnable(*p.flush_watches.front().user);
    unlink<in_owner>(p.flush_watches.front());
    p.flush_watches.pop_front();
  }
}

/// Wakes the operations that wait on a stream that has just ended.
void protocol::wake_users(stream& s) noexcept {
  if (s.user != nullptr) make_runnable(*s.user);
  for (; !s.watches.empty(); s.watches.pop_front()) {
    unlink<in_queue>(s.watches.front());
    make_runnable(*s.watches.front().user);
  }
}

void protocol::acknowledge(stream& s, std::uint64_t batch) {
  if (s.ended) return;
  if (s.acks_due++ == 0) delayed_acks_.push_back(s);
  if (s.acks_due >= batch) send_ack(s);
}

void protocol::send_ack(stream& s) {
  unlink<in_delayed_acks>(s);
  send_control(s.peer, {.type = frame_type::stream_ack,
                        .sequence = std::exchange(s.acks_due, 0),
                        .number = s.address});
}

void protocol::send_acks() {
  while (!delayed_acks_.empty()) send_ack(delayed_acks_.front());
}

void protocol::close_stream(stream& s, const error& cause) {
  context* const ctx = s.ctx;
  const int peer = s.peer;
  // The peer discards the substreams that it has not accepted, and sends nothing about them.
  static const error orderly(errc::closed, "the channel that it belongs to has been closed");
  for (stream& substream : s.substreams) end_stream(substream, cause ? cause : orderly);
  if (ctx == nullptr || s.peer_closed || is_absent(*ctx, peer)) return destroy(s);
  send_control(peer, {.type = frame_type::stream_close, .number = s.address},
               cause ? encoded(cause) : "");
  if (s.key == 0) {
    s.claimed = false;  // It stays, to match the peer's `stream_open`.
    s.user = nullptr;
    s.substreams.clear();
    s.charge = quota_charge(of(rank_).quota_used, 2);
  } else {
    destroy(s);
  }
  bound_controls(*ctx, peer);
}

void protocol::end_stream(stream& s, const error& cause) {
  if (s.ended) return;
  s.ended = cause;
  wake_users(s);
  for (stream& substream : s.substreams) end_stream(substream, cause);
}

/// Ends the stream if its context has broken, this rank has left that, or the peer is absent.
void protocol::check_stream(stream& s) {
  const context& ctx = *s.ctx;
  if (ctx.broken || ctx.left) return forget_stream(s);
  if (!is_absent(ctx, s.peer)) return;
  if (const bool only_awaits_open = !s.claimed && s.key == 0; only_awaits_open) return destroy(s);
  if (!s.ended) end_stream(s, absence(ctx, s.peer));
}

/// Fails one acceptor for which no stream can come, or else moves on to the next accept queue.
void protocol::fail_next_acceptor(context& ctx) {
  auto queue = ctx.accept_queues.lower_bound(*ctx.next_queue);
  if (queue != ctx.accept_queues.end()) {
    for (stream_acceptor& acceptor : queue->second.acceptors) {
      acceptor.failure = why_unacceptable(acceptor, ctx);
      if (acceptor.failure) {
        make_runnable(*acceptor.user);
        return cancel_accept(acceptor, ctx);
      }
      if (acceptor.peer != any_peer) break;  // The others wait for the same peer.
    }
    ++queue;
  }
  ctx.next_queue = queue != ctx.accept_queues.end() ? std::optional(queue->first) : std::nullopt;
}

void protocol::forget_stream(stream& s) {
  s.claimed ? detach(s, s.ctx->why_unusable()) : destroy(s);
}

void protocol::detach(stream& s, const error& cause) {
  s.finished = s.finished && s.inlines.empty() && s.messages.unexpected.empty();
  if (!s.finished) s.ended = cause;
  wake_users(s);
  leave_queues(s);
  unlink<in_owner>(s);
  unlink<in_delayed_acks>(s);
  of(s.peer).streams.erase(std::exchange(s.key, 0));
  discard_all(s.inlines);
  discard_all(s.messages.unexpected);
  s.ctx = nullptr;
}

void protocol::destroy(stream& s) {
  for (auto it = s.substreams.begin(); it != s.substreams.end();) {
    if (stream& substream = *it++; !substream.claimed) destroy(substream);
  }
  s.user = nullptr;
  detach(s, {});
  pool_.destroy(s);
}

bool protocol::on_stream_open(int peer, const header& head) {
  const stream_topic topic{static_cast<topic_kind>(head.detail), head.sequence};
  peer_state& p = of(peer);
  if (topic.kind > topic_kind::channel_down || head.number != p.last_stream_received + 1)
    return false;
  const std::uint64_t key = 2 * ++p.last_stream_received;
  context* const ctx = find_context(peer, head.context_id);
  if (ctx == nullptr || ctx->left || ctx->broken) return head.context_id <= p.last_context_id;

  if (stream* matched = half_open(*ctx, topic, peer, true)) {
    leave_queues(*matched);
    matched->claimed ? learn_key(*matched, key) : destroy(*matched);
    return true;
  }
  stream* const parent = find_stream(peer, topic.number);
  // The opener learns that the parent stream has ended, and ends its substreams itself.
  if (topic.kind == topic_kind::substream && (parent == nullptr || parent->ctx != ctx)) return true;

  stream& s = make_stream(*ctx, peer, topic);
  learn_key(s, key);
  s.address = key + 1;
  s.charge = quota_charge(p.quota_used, 2);
  if (topic.kind == topic_kind::substream) {
    parent->substreams.push_back(s);
  } else if (stream_acceptor* acceptor = first_acceptor(*ctx, topic, peer)) {
    cancel_accept(*acceptor, *ctx);
    acceptor->accepted = &s;
    claim(s);
    make_runnable(*acceptor->user);
  } else {
    ctx->accept_queues[{topic, peer}].streams.push_back(s);
    if (!topic.is_simultaneous()) ctx->accept_queues[{topic, any_peer}].any_streams.push_back(s);
  }
  return true;
}

void protocol::on_inline(const incoming& frame) {
  stream* const s = find_stream(frame.peer, frame.head.number);
  if (s == nullptr || s->ended) return return_credit(frame.peer, frame.head);
  traffic_.bytes_received.add(frame.size);
  queue_unexpected(s->inlines, frame);
  if (s->user != nullptr) make_runnable(*s->user);
}

void protocol::on_ack(int peer, const header& head) noexcept {
  stream* const s = find_stream(peer, head.number);
  if (s == nullptr) return;
  s->acks_received += head.sequence;
  if (s->user != nullptr) make_runnable(*s->user);
}

void protocol::on_stream_close(int peer, const header& head, const error& cause) {
  stream* const s = find_stream(peer, head.number);
  if (s == nullptr || s->ended) return;
  if (!s->claimed && s->topic.kind == topic_kind::object) return destroy(*s);
  if (!s->claimed)
    s->charge = quota_charge(of(peer).quota_used, 1 + quota_charge::weight_with(cause));
  s->peer_closed = true;
  s->finished = !cause;
  if (cause) discard_all(s->messages.unexpected);
  static const error orderly(errc::closed, "the other end has closed");
  end_stream(*s, cause ? cause : orderly);
}

}  // namespace convene::mesh
