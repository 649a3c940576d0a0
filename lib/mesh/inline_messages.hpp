#pragma once

#include <string_view>

#include "mesh/peer_table.hpp"

namespace convene::mesh {

/// Sends and receives streams' inline messages, which are short and copied, and their acks. It
/// alone writes `stream::acks_received` and `acks_due`, and adds to `inlines` and `watches`.
class inline_messages {
 public:
  inline_messages(protocol& owner, int peers) : protocol_(owner), watches_(peers) {}

  // For the layers above.

  /// Sends a copy of `message`, of at most the link's `max_payload`, unless the stream has ended.
  /// With `on_credit`, the link's credit must cover the message. Without it, the caller has to
  /// bound how many messages are unread.
  void send(stream& s, std::string_view message, std::uint64_t label = 0, bool on_credit = false);

  /// Frees `s.first_inline()`.
  void pop(stream& s);

  /// Whether the stream has not ended, and all the control frames for its peer have been written.
  bool is_flushed(const stream& s) const noexcept;
  void watch_flush(stream& s, flush_watch& watch);

  /// As `watch_flush`, with no stream, and `user` is made runnable even if it need not wait.
  void watch_link(int peer, flush_watch& watch);

  /// Acknowledges one message, which adds one to `acks_received` at the other end. The ack is
  /// delayed until `batch` messages are due, or until `send_acks`.
  void acknowledge(stream& s, std::uint64_t batch);
  bool has_acks_due() const noexcept { return !delayed_acks_.empty(); }
  void send_acks();

  // For the other parts only.

  /// Called when the link has written frames to `peer`. Completes the watches that waited for them.
  void on_written(int peer) noexcept;

  /// The first overload handles a `frames::stream_inline`.
  bool on(int peer, const header& head, const std::byte* payload);
  bool on(int peer, frames::stream_ack frame) noexcept;

 private:
  void send_ack(stream& s);

  protocol& protocol_;
  per_peer<list<flush_watch, in_queue>> watches_;
  list<stream, in_delayed_acks> delayed_acks_;
};

}  // namespace convene::mesh
