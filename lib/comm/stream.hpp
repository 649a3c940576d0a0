#pragma once

#include <string_view>

#include "comm/engine.hpp"

namespace convene::comm {

using mesh::stream_mode;
using mesh::stream_topic;

/// Set its `user` to the operation to wake, then pass it to `stream::watch_flush`.
using mesh::flush_watch;

/// Why the messages that `watch` waits for are lost. Null if they are written, or may yet be.
inline const error* loss_of(const flush_watch& watch) noexcept {
  return !watch.flushed && watch.on->ended ? &watch.on->ended : nullptr;
}

/// A non-owning handle, which may be null, to this rank's end of a stream: a connection with
/// another rank of a communicator. A stream carries short *messages*, which are copied, and a
/// composed operation's sends and receives. Use it under the engine's lock, and `close` it exactly
/// once, even if it has ended.
class stream {
 public:
  stream() noexcept = default;
  stream(mesh::protocol& protocol, mesh::stream* end) noexcept : protocol_(&protocol), end_(end) {}

  /// This rank must not have left `comm`. The stream that is returned may have ended already.
  static stream open(engine& owner, const comm_state& comm, int rank, const stream_topic& topic) {
    return {owner.protocol, &owner.protocol.streams.open(*comm.ctx, rank, topic)};
  }

  explicit operator bool() const noexcept { return end_ != nullptr; }

  /// Closes the stream and nulls this handle. With an empty `cause`, the other end is `finished`.
  void close(const error& cause) { protocol_->streams.close(*std::exchange(end_, nullptr), cause); }

  /// A substream ends when this stream does. `accept_substream` returns the oldest that the other
  /// end has opened, or null. Both require that this stream has no `failure`, or has a message.
  stream open_substream() const { return {*protocol_, &protocol_->streams.open_substream(*end_)}; }
  stream accept_substream() const {
    return {*protocol_, protocol_->streams.accept_substream(*end_)};
  }

  /// The operation, if any, that is woken by a message, an acknowledgement and the stream's end.
  mesh::operation*& user() const noexcept { return end_->user; }

  /// Why nothing more will arrive, if so. The messages that have arrived can still be read.
  const error& ended() const noexcept { return end_->ended; }

  /// Whether the other end has closed with no error, and nothing that it sent is lost.
  bool finished() const noexcept { return end_->finished; }
  bool was_closed_early() const noexcept { return end_->peer_closed && !end_->finished; }

  /// As `ended`, but also set as soon as the communicator breaks, which may end the stream later.
  const error& failure() const noexcept { return ended() ? ended() : end_->ctx->health.broken(); }
  bool is_broken() const noexcept { return end_->ctx != nullptr && end_->ctx->health.broken(); }

  /// Sends a copy of `message`, unless the stream has `ended`. It must fit one frame, which on
  /// every link holds 16 KiB. There is no flow control: the caller must bound how many are unread.
  void send(std::string_view message, std::uint64_t label = 0) const {
    protocol_->inlines.send(*end_, message, label);
  }

  /// As `send`, but the link's flow control bounds the unread messages. Requires `has_credit`.
  void send_on_credit(std::string_view message, std::uint64_t label) const {
    protocol_->inlines.send(*end_, message, label, true);
  }
  bool has_credit(std::size_t size) const noexcept {
    return size <= link().max_payload && link().credit.covers(size);
  }

  /// Returns true if the messages sent so far are in the kernel or the ring. An operation may then
  /// succeed, since this also makes a `close` wait until those messages are delivered.
  bool confirm_flushed() const noexcept {
    if (!protocol_->inlines.is_flushed(*end_)) return false;
    link().out.rely_on_written();
    return true;
  }

  /// As `confirm_flushed`, but sets `watch.flushed` once they are written, unless the stream ends.
  void watch_flush(flush_watch& watch) const {
    protocol_->inlines.watch_flush(*end_, watch);
    link().out.rely_on_queued();
  }

  /// `message` and `label` are those of the oldest unread message, and valid until `pop_message`.
  bool has_message() const noexcept { return !end_->inlines.empty(); }
  std::string_view message() const noexcept { return end_->first_inline(); }
  std::uint64_t label() const noexcept { return end_->first_label(); }
  void pop_message() const { protocol_->inlines.pop(*end_); }

  /// Adds one to the other end's `acknowledged`. The ack is delayed until `batch` acks are due, the
  /// engine is idle, or it next checks its links.
  void acknowledge(std::uint64_t batch) const { protocol_->inlines.acknowledge(*end_, batch); }
  std::uint64_t acknowledged() const noexcept { return end_->acks_received; }

  /// Only the `comm` layer may call this.
  mesh::stream* in_mesh() const noexcept { return end_; }

 private:
  mesh::peer_state& link() const noexcept { return protocol_->peers[end_->peer]; }

  mesh::protocol* protocol_ = nullptr;
  mesh::stream* end_ = nullptr;
};

}  // namespace convene::comm
