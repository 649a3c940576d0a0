#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>

#include "mesh/operation.hpp"

namespace convene::mesh {

struct in_any_peers;
struct in_delayed_acks;

/// How a stream finds its other end. These values travel between ranks.
enum class stream_mode : std::uint8_t {
  queued,        ///< Accepted in order, even if the opener has closed it.
  revocable,     ///< Discarded if, before it is accepted, the opener closes it or is absent.
  substream,     ///< Belongs to a parent stream, whose address is the topic's number.
  simultaneous,  ///< Both ends open it, and their k-th opens match.
};

/// What a stream is opened for. The protocol only compares `number`, `service` and `name`.
struct stream_topic {
  static constexpr std::size_t max_name_bytes = 256;

  stream_mode mode{};
  std::uint64_t number = 0;
  std::uint64_t service = 0;  ///< Like a port, it keeps different users' streams apart.
  std::string name = {};

  friend auto operator<=>(const stream_topic&, const stream_topic&) = default;
};

/// Waits until a stream's inline messages so far are written, or the stream ends. If it has had to
/// wait, it is then unlinked and `user` is made runnable. The caller owns it and sets `user`.
struct flush_watch : hook<in_queue>, hook<in_owner> {
  operation* user = nullptr;
  bool flushed = false;

  const stream* on = nullptr;
  std::uint64_t mark = 0;  ///< The `send_queue::controls_gone()` that it waits for.
};

/// A connection between two ranks of a context. It carries *inline messages*, which are short and
/// copied, and sends and receives of its own. Whatever arrives for a closed end is discarded, so
/// nothing is left behind however the stream ends. `stream_mux` owns it, and writes its fields
/// unless their comments say otherwise. The layers above write only `user`.
struct stream : hook<in_mesh>,
                hook<in_owner>,
                hook<in_queue>,
                hook<in_any_peers>,
                hook<in_delayed_acks> {
  /// A stream's messages have this plus its address as their tag, which is beyond any user's tag.
  static constexpr std::uint64_t first_tag = std::uint64_t{1} << 32U;

  /// The oldest inline message, which must exist. It is valid until `inline_messages::pop`.
  std::string_view first_inline() noexcept {
    unexpected_frame& message = inlines.front();
    return {reinterpret_cast<const char*>(message.payload()), message.stored()};
  }

  std::uint64_t first_label() const noexcept {
    return inlines.front().head.as<frames::stream_inline>().label;
  }

  context* ctx = nullptr;  ///< Null once the context has broken, or this rank has left it.
  int peer = 0;
  stream_topic topic;

  // A frame names a stream by twice the id that the opener gave it, plus one if the frame's sender
  // has only accepted the stream.
  std::uint64_t address = 0;  ///< Its name in our frames.
  std::uint64_t key = 0;      ///< Its name in the peer's frames; 0 until that is known.

  error ended;                ///< Why nothing more will arrive. `inlines` can still be read.
  bool peer_closed = false;   ///< The peer has closed its end.
  bool finished = false;      ///< The peer closed with no error, and nothing that it sent is lost.
  bool claimed = false;       ///< This rank has opened or accepted it, and has yet to close it.
  operation* user = nullptr;  ///< Made runnable by an inline message, an ack, or the stream's end.

  // Written only by `inline_messages`.
  std::uint64_t acks_received = 0;  ///< How many inline messages the peer has acknowledged.
  std::uint64_t acks_due = 0;       ///< How many messages our next ack will acknowledge.

  list<unexpected_frame, in_queue> inlines;  ///< Filled by `inline_messages`.
  list<flush_watch, in_owner> watches;       ///< Filled by `inline_messages`.
  match_queues messages;                     ///< Filled by `matcher`.
  list<stream, in_queue> substreams;  ///< The ones that we have opened, or have yet to accept.
  quota_charge charge;                ///< Held while the stream is not `claimed`.
};

/// Waits to accept a stream. The caller owns it, and sets `user` and `outlasts_peers`.
struct stream_acceptor : hook<in_queue> {
  operation* user = nullptr;  ///< Made runnable if `accepted` or `failure` is set after a wait.
  stream* accepted = nullptr;
  error failure;

  stream_topic topic;
  int peer = 0;
  bool outlasts_peers = false;  ///< With `any_peer`: keep waiting when no other rank is left.
  std::uint64_t order = 0;      ///< The lowest is served first.
};

/// Orders pairs of a topic and a peer. A pair may also refer to its topic, so that a look-up need
/// not copy the topic's name.
struct by_topic_and_peer {
  using is_transparent = void;

  template <class A, class B>
  bool operator()(const A& a, const B& b) const noexcept {
    return std::tie(a.first, a.second) < std::tie(b.first, b.second);
  }
};

/// The streams and acceptors that wait for each other, for one topic and one peer or `any_peer`.
struct accept_queue {
  bool empty() const noexcept {
    return streams.empty() && any_streams.empty() && acceptors.empty();
  }

  /// Streams not yet accepted; or, in a simultaneous open, opened by only one end so far.
  list<stream, in_queue> streams;
  list<stream, in_any_peers> any_streams;  ///< In an `any_peer` queue: those from every peer.
  list<stream_acceptor, in_queue> acceptors;
};

}  // namespace convene::mesh
