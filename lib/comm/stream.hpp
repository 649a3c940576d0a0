#pragma once

#include <string_view>

#include "comm/engine.hpp"

namespace convene::comm {

using mesh::stream_mode;
using mesh::stream_topic;

/// Set `user` to the operation to wake, and give it to `stream::watch_flush`.
using mesh::flush_watch;

/// Refers to this rank's end of a connection with another rank of a communicator, or to nothing.
/// The connection carries short *messages*, which are copied, and a composed operation's sends and
/// receives. Use it under the engine's lock, and `close` it once, even if it has ended.
class stream {
 public:
  stream() noexcept = default;
  stream(mesh::protocol& protocol, mesh::stream* end) noexcept : protocol_(&protocol), end_(end) {}

  /// This rank must not have left `comm`. The stream may have ended already.
  static stream open(engine& owner, const comm_state& comm, int rank, const stream_topic& topic) {
    return {owner.protocol, &owner.protocol.streams.open(*comm.ctx, rank, topic)};
  }

  explicit operator bool() const noexcept { return end_ != nullptr; }

  /// If `cause` is empty, the other end becomes `finished`. This then refers to nothing.
  void close(const error& cause) { protocol_->streams.close(*std::exchange(end_, nullptr), cause); }

  /// A substream ends when this stream does. `accept_substream` gives the oldest that the other end
  /// has opened, if any. Both require that this stream has no `failure`, or still has messages.
  stream open_substream() const { return {*protocol_, &protocol_->streams.open_substream(*end_)}; }
  stream accept_substream() const {
    return {*protocol_, protocol_->streams.accept_substream(*end_)};
  }

  /// The operation, if any, that is woken by a message, an acknowledgement and the stream's end.
  mesh::operation*& user() const noexcept { return end_->user; }

  /// Why nothing more will come. The messages that have come can still be read.
  const error& ended() const noexcept { return end_->ended; }

  /// Whether the other end has closed with no error, and nothing that it sent is lost.
  bool finished() const noexcept { return end_->finished; }
  bool was_closed_early() const noexcept { return end_->peer_closed && !end_->finished; }

  /// As `ended`, but also set as soon as the communicator breaks, which may end the stream later.
  const error& failure() const noexcept { return ended() ? ended() : end_->ctx->health.broken(); }
  bool is_broken() const noexcept { return end_->ctx != nullptr && end_->ctx->health.broken(); }

  /// A message must fit one frame, which on every link holds 16 KiB. The caller has to bound how
  /// many such messages are unread. It does nothing once `ended`.
  void send(std::string_view message, std::uint64_t label = 0) const {
    protocol_->inlines.send(*end_, message, label);
  }

  /// The link's flow control bounds these. They require `has_credit`.
  void send_on_credit(std::string_view message, std::uint64_t label) const {
    protocol_->inlines.send(*end_, message, label, true);
  }
  bool has_credit(std::size_t size) const noexcept {
    return size <= link().max_payload && link().credit.covers(size);
  }

  /// Whether the messages so far are in the kernel or the ring. If they are, a success may depend
  /// on them, so the links will not close before they have been delivered.
  bool confirm_flushed() const noexcept {
    if (!protocol_->inlines.is_flushed(*end_)) return false;
    link().out.rely_on_written();
    return true;
  }

  /// As `confirm_flushed`, but sets `watch.flushed` when they get there, unless the stream ends.
  void watch_flush(flush_watch& watch) const noexcept {
    protocol_->inlines.watch_flush(*end_, watch);
    link().out.rely_on_queued();
  }

  /// The oldest unread message is valid until `pop_message`.
  bool has_message() const noexcept { return !end_->inlines.empty(); }
  std::string_view message() const noexcept { return end_->first_inline(); }
  std::uint64_t label() const noexcept { return end_->first_label(); }
  void pop_message() const { protocol_->inlines.pop(*end_); }

  /// Adds one to the other end's `acknowledged`, once `batch` are due or the loop has time.
  void acknowledge(std::uint64_t batch) const { protocol_->inlines.acknowledge(*end_, batch); }
  std::uint64_t acknowledged() const noexcept { return end_->acks_received; }

  /// For the `comm` layer.
  mesh::stream* in_mesh() const noexcept { return end_; }

 private:
  mesh::peer_state& link() const noexcept { return protocol_->peers[end_->peer]; }

  mesh::protocol* protocol_ = nullptr;
  mesh::stream* end_ = nullptr;
};

}  // namespace convene::comm
