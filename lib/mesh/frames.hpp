#pragma once

// The wire format. A frame is a 48-byte `header`, which holds an `envelope` or one of the structs
// in `frames`, and then a payload. The structs are grouped by the class that handles them.

#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/codec.hpp"
#include "core/disconnection.hpp"
#include "link/transport.hpp"
#include "mesh/signature.hpp"

namespace convene::mesh {

/// Ranks compare this version during bootstrap. Raise it with any change to what they exchange,
/// including the choice and order of an algorithm's messages.
inline constexpr std::uint32_t protocol_version = 13;

enum class frame_type : std::uint8_t {
  // These hold an `envelope`.
  eager,            ///< A whole message, sent on credit without waiting for its receive.
  rts,              ///< Request to send. The payload is the message's size.
  single_copy_rts,  ///< An RTS whose message the receiver may read in the sender's memory.
  tombstone,        ///< Replaces a send that failed before its frame left. The payload is an error.
  check,            ///< Carries only a collective's signature.
  status_query,     ///< A `check` from a collective that has waited long. It asks for a `status`.

  // Each of these holds the struct of its name.
  // clang-format off
  status, cts, ats, receive_failed, data, send_failed, agreement, open, leave, notices,
  failed, broken, vote, vote_failed, shrinking, excluded, evicted, credit, out_of_memory,
  unreachable, stream_open, stream_close, stream_inline, stream_ack,
  // clang-format on
};

constexpr bool is_rts(frame_type type) noexcept {
  return type == frame_type::rts || type == frame_type::single_copy_rts;
}

/// Addresses a frame to an operation, as in MPI.
struct envelope {
  bool point_to_point() const noexcept { return sig.kind == detail::op_kind::send; }

  std::uint64_t context_id = 0;  ///< The sender's id for the context, in any frame that has one.
  std::uint64_t sequence = 0;    ///< A collective's number in its context, or a send's tag.
  std::uint64_t rts_id = 0;      ///< Numbers an RTS among those on its link, from 1.
  signature sig{};
};

namespace frames {

/// A `bool` with no padding, for which a peer cannot send an invalid value.
class flag {
 public:
  constexpr flag(bool set = false) noexcept : value_(set ? 1 : 0) {}
  constexpr explicit operator bool() const noexcept { return value_ != 0; }
  friend bool operator==(flag, flag) = default;

 private:
  std::uint64_t value_;
};

// For `status_queries`.

/// The payload, if any, has a bit for each peer that has started collective number `sequence`.
struct status {
  static constexpr auto type = frame_type::status;
  std::uint64_t context_id = 0;
  std::uint64_t started = 0;  ///< How many collectives the sender has started.
  std::uint64_t sequence = 0;
};

// For `sender`.

/// Clear to send: the receiver wants the message's data, from `offset` on.
struct cts {
  static constexpr auto type = frame_type::cts;
  std::uint64_t rts_id = 0;
  std::uint64_t offset = 0;
};

/// Ack to sender: the receiver has read a single-copy message.
struct ats {
  static constexpr auto type = frame_type::ats;
  std::uint64_t rts_id = 0;
};

/// The receive that matched this RTS has failed. The payload is the error.
struct receive_failed {
  static constexpr auto type = frame_type::receive_failed;
  std::uint64_t rts_id = 0;
};

// For `receiver`.

/// The payload is the next part of the message.
struct data {
  static constexpr auto type = frame_type::data;
  std::uint64_t rts_id = 0;
};

/// The send of this RTS has failed. The payload is the error.
struct send_failed {
  static constexpr auto type = frame_type::send_failed;
  std::uint64_t rts_id = 0;
};

// For `offload_tracker`.

/// One step of `backends::agreement`.
struct agreement {
  static constexpr auto type = frame_type::agreement;
  enum class step : std::uint64_t {
    ready,     ///< The sender has received every participant's RTS.
    proposal,  ///< The sender proposes `timestamp`, which is not 0.
    done,      ///< The sender's part of the operation has succeeded.
  };

  step reached{};
  std::uint64_t timestamp = 0;
  std::uint64_t rts_id = 0;
  flag is_recipients_rts = false;  ///< Whether this frame's recipient sent that RTS.
};

// For `context_table`.

/// The sender has opened a context. The last three fields are its `context_key`.
struct open {
  static constexpr auto type = frame_type::open;
  std::uint64_t context_id = 0;
  std::uint64_t parent_id = 0;
  std::uint64_t kind = 0;
  std::uint64_t number = 0;
  flag internal = false;
};

/// The sender starts no more operations on the context, and opens no more children.
struct leave {
  static constexpr auto type = frame_type::leave;
  std::uint64_t context_id = 0;
  std::uint64_t started = 0;
  flag moves_on = false;  ///< The sender stays in a group that a shrink of this context has made.
};

/// The payload is the headers of some `open` and `leave` frames, in order.
struct notices {
  static constexpr auto type = frame_type::notices;
  static constexpr std::size_t max_headers = 64;
  std::uint64_t unused = 0;
};

// For `failure_notifier`. Each payload is an error. A `dead_peer` is the first member that the
// sender knows to have died. It changes nothing, but lets the receiver name that death in turn.

/// `count` collectives from number `first` on have failed.
struct failed {
  static constexpr auto type = frame_type::failed;
  std::uint64_t context_id = 0;
  std::uint64_t first = 0;
  std::uint64_t count = 0;
  flag is_loss = false;  ///< The group has lost a member, and the error is such a loss.
  std::int64_t dead_peer = core::no_peer;
};

/// The context is broken. If it is `aborted`, its lanes are broken too.
struct broken {
  static constexpr auto type = frame_type::broken;
  std::uint64_t context_id = 0;
  flag aborted = false;
  std::int64_t dead_peer = core::no_peer;
};

// For `survivor_vote`.

/// The payload is a `mesh::vote`. The context is that of one `shrink` or one `agree`.
struct vote {
  static constexpr auto type = frame_type::vote;
  std::uint64_t context_id = 0;
};

/// The sender's attempt at this context's vote has failed. The payload is the error.
struct vote_failed {
  static constexpr auto type = frame_type::vote_failed;
  std::uint64_t context_id = 0;
  std::uint64_t attempt = 0;
};

/// The sender has called `shrink` on this context. The payload is the error that led to the call.
struct shrinking {
  static constexpr auto type = frame_type::shrinking;
  std::uint64_t context_id = 0;
  std::uint64_t shrink = 0;
  std::uint64_t attempt = 0;
};

/// The sender will never take part in a `shrink` or an `agree` on this context again.
struct excluded {
  static constexpr auto type = frame_type::excluded;
  std::uint64_t context_id = 0;
};

// For `evictor`.

/// The peer `by` has evicted `peer` from the context.
struct evicted {
  static constexpr auto type = frame_type::evicted;
  std::uint64_t context_id = 0;
  std::uint64_t peer = 0;
  std::uint64_t by = 0;
};

// For `credit_account`.

struct credit {
  static constexpr auto type = frame_type::credit;
  std::uint64_t bytes = 0;
};

// For `loss_tracker`.

/// The sender has run out of memory, and the link ends next.
struct out_of_memory {
  static constexpr auto type = frame_type::out_of_memory;
  std::uint64_t unused = 0;
};

/// The sender's link to `peer`, which may be alive, has ended. The payload is the reason, as text.
struct unreachable {
  static constexpr auto type = frame_type::unreachable;
  std::uint64_t peer = 0;
};

// For `stream_mux`.

/// The sender has opened a stream. The last three fields and the payload are its `stream_topic`.
struct stream_open {
  static constexpr auto type = frame_type::stream_open;
  std::uint64_t context_id = 0;
  std::uint64_t id = 0;  ///< Numbers the streams that the sender opens on this link, from 1.
  std::uint64_t mode = 0;
  std::uint64_t number = 0;
  std::uint64_t service = 0;
};

/// The sender has closed its end. The payload is an error, or empty for an orderly close.
struct stream_close {
  static constexpr auto type = frame_type::stream_close;
  std::uint64_t address = 0;
};

// For `inline_messages`.

/// The payload is the message.
struct stream_inline {
  static constexpr auto type = frame_type::stream_inline;
  std::uint64_t address = 0;
  std::uint64_t label = 0;
  flag on_credit = false;
};

struct stream_ack {
  static constexpr auto type = frame_type::stream_ack;
  std::uint64_t address = 0;
  std::uint64_t count = 0;  ///< How many inline messages it acknowledges, since the last ack.
};

}  // namespace frames

/// The credit that an eager or inline message of `length` bytes takes.
constexpr std::size_t credit_for(std::size_t length) noexcept { return length + 128; }

struct header {
  header() noexcept = default;

  header(frame_type of_type, const envelope& to, std::size_t payload_bytes = 0) noexcept
      : length(static_cast<std::uint32_t>(payload_bytes)), type(of_type), fields(to) {}

  /// `frame` is one of `frames`.
  template <class Frame>
    requires std::is_const_v<decltype(Frame::type)>
  header(const Frame& frame, std::size_t payload_bytes = 0) noexcept
      : header(Frame::type, envelope{}, payload_bytes) {
    static_assert(sizeof frame <= sizeof fields);
    static_assert(std::has_unique_object_representations_v<Frame>, "padding would leak");
    std::memcpy(static_cast<void*>(&fields), &frame, sizeof frame);
  }

  /// Requires that `type` is `Frame::type`.
  template <class Frame>
  Frame as() const noexcept {
    Frame frame;
    std::memcpy(static_cast<void*>(&frame), &fields, sizeof frame);
    return frame;
  }

  /// How much of its sender's credit the frame has taken.
  std::size_t credit() const noexcept {
    const bool on_credit = type == frame_type::eager || (type == frame_type::stream_inline &&
                                                         as<frames::stream_inline>().on_credit);
    return on_credit ? credit_for(length) : 0;
  }

  std::uint32_t length = 0;  ///< The payload's size.
  frame_type type{};
  std::array<std::uint8_t, 3> unused{};
  /// Valid for the types that hold an envelope; the `frames` structs overlay it. It is not read
  /// through `as`, since copying it as bytes costs 10 ns more.
  envelope fields;
};

static_assert(std::has_unique_object_representations_v<header>, "padding would leak");
static_assert(sizeof(header) == sizeof(link::frame_head));

}  // namespace convene::mesh
