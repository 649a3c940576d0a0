#pragma once

#include <compare>
#include <cstdint>
#include <string_view>

#include "mesh/operation.hpp"

namespace convene::mesh {

struct in_any_peers;
struct in_delayed_acks;

/// What a line is opened for. These values travel between ranks.
enum class topic_kind : std::uint8_t {
  bundle,     ///< Answered in order, even if the caller has hung up.
  object,     ///< Forgotten if the caller hangs up first.
  substream,  ///< It belongs to another line, whose address is its number.

  // Both ends dial, and the k-th dials meet. There is one for each direction of a pair.
  channel_up,
  channel_down,
};

struct stream_topic {
  topic_kind kind{};
  std::uint64_t number = 0;

  bool is_simultaneous() const noexcept { return kind >= topic_kind::channel_up; }

  friend auto operator<=>(const stream_topic&, const stream_topic&) = default;
};

/// As the peer of a listener.
inline constexpr int any_peer = -1;

/// Waits until a line's notes so far have been written, or it has ended. It is unlinked then.
struct flush_watch : hook<in_queue>, hook<in_owner> {
  operation* user = nullptr;
  bool flushed = false;

  const stream* on = nullptr;
  std::uint64_t mark = 0;
};

/// A conversation between two ranks of a lane, like a connection. It carries *notes*, which are
/// short and copied, and sends and receives of its own. Once an end has hung up, whatever comes for
/// it is dropped, so nothing is left behind however it ends. The node owns it.
struct stream : hook<in_mesh>,
                hook<in_owner>,
                hook<in_queue>,
                hook<in_any_peers>,
                hook<in_delayed_acks> {
  /// Messages on a line have this plus its address as their tag, which no user's reaches.
  static constexpr std::uint64_t first_tag = std::uint64_t{1} << 32U;

  /// Requires that there is one. It lasts until `node::drop_note`.
  std::string_view first_inline() noexcept {
    unexpected_frame& message = inlines.front();
    return {reinterpret_cast<const char*>(message.payload()), message.stored()};
  }

  std::uint64_t first_label() const noexcept { return inlines.front().head.sequence; }

  context* ctx = nullptr;  ///< Null once that has broken, or this rank has left it.
  int peer = 0;
  stream_topic topic;

  // Twice the caller's ticket, and one more in frames from an end that has only answered.
  std::uint64_t address = 0;  ///< In our frames.
  std::uint64_t key = 0;      ///< In the peer's; 0 until that is known.

  error ended;                ///< Why nothing more will come. Notes that have come can be read.
  bool peer_closed = false;   ///< The peer has,
  bool finished = false;      ///< and gave no cause, and nothing that it sent is lost.
  bool claimed = false;       ///< This rank has dialled or answered it, and has yet to hang up.
  operation* user = nullptr;  ///< Made ready by a note, a receipt, and the end.

  std::uint64_t acks_received = 0;  ///< How many notes the peer has acknowledged,
  std::uint64_t acks_due = 0;       ///< and how many we have, but have yet to say so.

  list<unexpected_frame, in_queue> inlines;
  list<flush_watch, in_owner> watches;
  match_queues messages;
  list<stream, in_queue> substreams;  ///< Those that we have dialled, or have yet to answer.
  quota_charge charge;                ///< Until it is held.
};

/// Waits to answer a line.
struct stream_acceptor : hook<in_queue> {
  operation* user = nullptr;  ///< Made ready when one of the next two is set.
  stream* accepted = nullptr;
  error failure;

  stream_topic topic;
  int peer = 0;
  bool outlasts_peers = false;  ///< With `any_peer`: it does not fail when none is left.
  std::uint64_t order = 0;
};

/// Where lines and listeners meet, for one topic and one peer or `any_peer`.
struct accept_queue {
  bool empty() const noexcept {
    return streams.empty() && any_streams.empty() && acceptors.empty();
  }

  list<stream, in_queue>
      streams;  ///< Unanswered; or for a mutual topic, not yet dialled by the peer.
  list<stream, in_any_peers> any_streams;
  list<stream_acceptor, in_queue> acceptors;
};

}  // namespace convene::mesh
