#include <algorithm>
#include <bit>

#include "mesh/protocol.hpp"

namespace convene::mesh {
namespace {

using queue_key = std::pair<const stream_topic&, int>;

accept_queue* find_queue(context& ctx, const stream_topic& topic, int peer) noexcept {
  const auto found = ctx.accept_queues.find(queue_key{topic, peer});
  return found == ctx.accept_queues.end() ? nullptr : &found->second;
}

void erase_if_empty(context& ctx, const stream_topic& topic, int peer) noexcept {
  const auto found = ctx.accept_queues.find(queue_key{topic, peer});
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

/// The oldest simultaneous stream that only one end has opened: this rank if `ours`, else the peer.
stream* half_open(context& ctx, const stream_topic& topic, int peer, bool ours) noexcept {
  accept_queue* queue =
      topic.mode == stream_mode::simultaneous ? find_queue(ctx, topic, peer) : nullptr;
  if (queue == nullptr || queue->streams.empty()) return nullptr;
  return (queue->streams.front().key == 0) == ours ? &queue->streams.front() : nullptr;
}

}  // namespace

void stream_mux::clear() noexcept {
  while (!all_.empty()) protocol_.pool.destroy(all_.front());
  by_key_.clear();
}

stream& stream_mux::make(context& ctx, int peer, const stream_topic& topic) {
  auto& s = protocol_.pool.make<stream>();
  all_.push_back(s);
  ctx.streams.push_back(s);
  s.ctx = &ctx;
  s.peer = peer;
  s.topic = topic;
  return s;
}

void stream_mux::learn_key(stream& s, std::uint64_t key) {
  s.key = key;
  by_key_.add(s.peer, key, s);
}

stream& stream_mux::open(context& ctx, int rank, const stream_topic& topic) {
  const int peer = ctx.ranks->peer_of(rank);
  stream* const matched = half_open(ctx, topic, peer, false);
  stream& s = matched != nullptr ? *matched : make(ctx, peer, topic);
  const std::uint64_t id = last_opened_[peer] + 1;
  s.address = 2 * id;
  claim(s);
  if (!ctx.takes_messages()) {
    detach(s, ctx.why_unusable());
  } else if (!protocol_.peers.is_absent(ctx, peer)) {
    last_opened_[peer] = id;  // Only a sent id is used up: the peer allows no gap in the ids.
    if (topic.mode != stream_mode::simultaneous) learn_key(s, s.address + 1);
    if (s.key == 0) ctx.accept_queues[{topic, peer}].streams.push_back(s);
    const header head(frames::stream_open{ctx.id, id, static_cast<std::uint64_t>(topic.mode),
                                          topic.number, topic.service},
                      topic.name.size());
    if (peer != protocol_.rank()) {
      protocol_.peers.send_control(peer, head, topic.name);
    } else {
      // Deliver a `stream_open` to this rank at once. An acceptor for any peer fails once the other
      // ranks have gone, and must not miss a frame that is still in transit then.
      protocol_.received(peer, std::bit_cast<link::frame_head>(head),
                         reinterpret_cast<const std::byte*>(topic.name.data()));
    }
  }
  return s;
}

stream& stream_mux::open_substream(stream& parent) {
  context& ctx = *parent.ctx;
  stream& s = open(ctx, ctx.ranks->rank_of(parent.peer), {stream_mode::substream, parent.address});
  parent.substreams.push_back(s);
  if (parent.ended) end(s, parent.ended);
  return s;
}

stream* stream_mux::accept_substream(stream& parent) {
  const auto s = std::ranges::find(parent.substreams, false, &stream::claimed);
  if (s == parent.substreams.end()) return nullptr;
  claim(*s);
  return &*s;
}

void stream_mux::claim(stream& s) {
  leave_queues(s);
  s.claimed = true;
  s.charge = {};
  if (!s.ended && protocol_.peers.is_absent(*s.ctx, s.peer))
    s.ended = protocol_.losses.absence(*s.ctx, s.peer);
}

void stream_mux::accept(stream_acceptor& acceptor, context& ctx, int rank,
                        const stream_topic& topic) {
  acceptor.topic = topic;
  acceptor.peer = rank == any_peer ? any_peer : ctx.ranks->peer_of(rank);
  // A broken context's sweep may have discarded the older streams already.
  if (accept_queue* queue = ctx.health.broken() ? nullptr : find_queue(ctx, topic, acceptor.peer);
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
error stream_mux::why_unacceptable(const stream_acceptor& acceptor, const context& ctx) const {
  if (ctx.health.broken()) return ctx.health.broken();
  if (acceptor.peer != any_peer)
    return protocol_.peers.is_absent(ctx, acceptor.peer)
               ? protocol_.losses.absence(ctx, acceptor.peer)
               : error();
  return acceptor.outlasts_peers ? error() : protocol_.losses.absence_of_all(ctx);
}

void stream_mux::cancel_accept(stream_acceptor& acceptor, context& ctx) noexcept {
  unlink<in_queue>(acceptor);
  erase_if_empty(ctx, acceptor.topic, acceptor.peer);
}

/// Wakes the operations that wait on a stream that has just ended.
void stream_mux::wake_users(stream& s) noexcept {
  if (s.user != nullptr) protocol_.operations.make_runnable(*s.user);
  for (; !s.watches.empty(); s.watches.pop_front()) {
    unlink<in_queue>(s.watches.front());
    protocol_.operations.make_runnable(*s.watches.front().user);
  }
}

void stream_mux::close(stream& s, const error& cause) {
  context* const ctx = s.ctx;
  const int peer = s.peer;
  // The peer discards the substreams that it has not accepted, and sends nothing about them.
  static const error orderly(errc::closed, "the channel that it belongs to has been closed");
  for (stream& substream : s.substreams) end(substream, cause ? cause : orderly);
  if (ctx == nullptr || s.peer_closed || protocol_.peers.is_absent(*ctx, peer)) return destroy(s);
  protocol_.peers.send_control(peer, frames::stream_close{s.address},
                               cause ? core::encoded(cause) : "");
  if (s.key == 0) {
    s.claimed = false;  // The stream stays, to match the peer's `stream_open`.
    s.user = nullptr;
    s.substreams.clear();
    s.charge = quota_charge(protocol_.peers[protocol_.rank()].quota_used, 2);
  } else {
    destroy(s);
  }
  protocol_.quotas.bound_controls(*ctx, peer);
}

void stream_mux::end(stream& s, const error& cause) {
  if (s.ended) return;
  s.ended = cause;
  wake_users(s);
  for (stream& substream : s.substreams) end(substream, cause);
}

void stream_mux::check(stream& s) {
  const context& ctx = *s.ctx;
  if (!ctx.takes_messages()) return forget(s);
  if (!protocol_.peers.is_absent(ctx, s.peer)) return;
  const bool only_awaits_open = s.key == 0;
  if (!s.claimed && (only_awaits_open || s.topic.mode == stream_mode::revocable)) return destroy(s);
  if (!s.ended) end(s, protocol_.losses.absence(ctx, s.peer));
}

void stream_mux::fail_next_acceptor(context& ctx) {
  auto queue = ctx.accept_queues.lower_bound(*ctx.next_queue);
  if (queue != ctx.accept_queues.end()) {
    for (stream_acceptor& acceptor : queue->second.acceptors) {
      acceptor.failure = why_unacceptable(acceptor, ctx);
      if (acceptor.failure) {
        protocol_.operations.make_runnable(*acceptor.user);
        return cancel_accept(acceptor, ctx);
      }
      if (acceptor.peer != any_peer) break;  // The later acceptors wait for the same peer.
    }
    ++queue;
  }
  ctx.next_queue = queue != ctx.accept_queues.end() ? std::optional(queue->first) : std::nullopt;
}

void stream_mux::forget(stream& s) { s.claimed ? detach(s, s.ctx->why_unusable()) : destroy(s); }

/// Takes the stream out of its context, and discards what is unread. The stream is not destroyed.
void stream_mux::detach(stream& s, const error& cause) {
  s.finished = s.finished && s.inlines.empty() && s.messages.unexpected.empty();
  if (!s.finished) s.ended = cause;
  wake_users(s);
  leave_queues(s);
  unlink<in_owner>(s);
  unlink<in_delayed_acks>(s);
  by_key_.erase(s.peer, std::exchange(s.key, 0));
  protocol_.unexpected.discard_all(s.inlines);
  protocol_.unexpected.discard_all(s.messages.unexpected);
  s.ctx = nullptr;
}

void stream_mux::destroy(stream& s) {
  for (auto it = s.substreams.begin(); it != s.substreams.end();) {
    if (stream& substream = *it++; !substream.claimed) destroy(substream);
  }
  s.user = nullptr;
  detach(s, {});
  protocol_.pool.destroy(s);
}

bool stream_mux::on(int peer, frames::stream_open frame, std::string_view name) {
  if (frame.mode > static_cast<std::uint64_t>(stream_mode::simultaneous) ||
      name.size() > stream_topic::max_name_bytes || frame.id != ++by_key_.last_id(peer)) {
    return false;
  }
  const stream_topic topic{static_cast<stream_mode>(frame.mode), frame.number, frame.service,
                           std::string(name)};
  const std::uint64_t key = 2 * frame.id;
  context* const ctx = protocol_.contexts.find(peer, frame.context_id);
  if (ctx == nullptr) return protocol_.contexts.has_opened(peer, frame.context_id);
  if (!ctx->takes_messages()) return true;

  if (stream* matched = half_open(*ctx, topic, peer, true)) {
    leave_queues(*matched);
    matched->claimed ? learn_key(*matched, key) : destroy(*matched);
    return true;
  }
  stream* const parent = find(peer, topic.number);
  // If the parent stream has ended, the opener will learn that and end its substreams itself.
  if (topic.mode == stream_mode::substream && (parent == nullptr || parent->ctx != ctx))
    return true;

  stream& s = make(*ctx, peer, topic);
  learn_key(s, key);
  s.address = key + 1;
  // The stream and its two accept queues each have a copy of the name.
  s.charge =
      quota_charge(protocol_.peers[peer].quota_used, 2 + 3 * name.size() / quota_charge::bytes);
  if (topic.mode == stream_mode::substream) {
    parent->substreams.push_back(s);
  } else if (stream_acceptor* acceptor = first_acceptor(*ctx, topic, peer)) {
    cancel_accept(*acceptor, *ctx);
    acceptor->accepted = &s;
    claim(s);
    protocol_.operations.make_runnable(*acceptor->user);
  } else {
    ctx->accept_queues[{topic, peer}].streams.push_back(s);
    if (topic.mode != stream_mode::simultaneous)
      ctx->accept_queues[{topic, any_peer}].any_streams.push_back(s);
  }
  return true;
}

bool stream_mux::on(int peer, frames::stream_close frame, const error& cause) {
  stream* const s = find(peer, frame.address);
  if (s == nullptr || s->ended) return true;
  if (!s->claimed && s->topic.mode == stream_mode::revocable) {
    destroy(*s);
    return true;
  }
  if (!s->claimed)
    s->charge =
        quota_charge(protocol_.peers[peer].quota_used, 1 + quota_charge::weight_with(cause));
  s->peer_closed = true;
  s->finished = !cause;
  if (cause) protocol_.unexpected.discard_all(s->messages.unexpected);
  static const error orderly(errc::closed, "the other end has closed");
  end(*s, cause ? cause : orderly);
  return true;
}

}  // namespace convene::mesh
