#pragma once

#include <string_view>

#include "mesh/peer_table.hpp"

namespace convene::mesh {

/// Carries streams' inline messages, which are short and copied, and their acknowledgements.
class inline_messages {
 public:
  inline_messages(protocol& owner, int peers) : protocol_(owner), watches_(peers) {}

  /// Sends a copy of at most the link's `max_payload`, unless the stream has ended. If it is not
  /// `on_credit`, the stream's user has to bound how many such messages are unread. If it is, the
  /// link's credit must cover it.
  void send(stream& s, std::string_view message, std::uint64_t label = 0, bool on_credit = false);

  /// Frees `s.first_inline()`.
  void pop(stream& s);

  /// Whether the stream has not ended, and its inline messages so far have been written.
  bool is_flushed(const stream& s) const noexcept;
  void watch_flush(stream& s, flush_watch& watch) noexcept;

  /// Adds one to `acks_received` at the other end. The ack is delayed until `batch` are due, or
  /// until `send_acks`.
  void acknowledge(stream& s, std::uint64_t batch);
  bool has_acks_due() const noexcept { return !delayed_acks_.empty(); }
  void send_acks();

  // The rest is for the other parts.

  /// The link has taken some of the frames for `peer`.
  void on_written(int peer) noexcept;

  /// Takes a `frames::stream_inline`.
  bool on(int peer, const header& head, const std::byte* payload);
  bool on(int peer, frames::stream_ack frame) noexcept;

 private:
  void send_ack(stream& s);

  protocol& protocol_;
  per_peer<list<flush_watch, in_queue>> watches_;
  list<stream, in_delayed_acks> delayed_acks_;
};

}  // namespace convene::mesh
