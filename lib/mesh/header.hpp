#pragma once

// The frames of the mesh protocol, which docs/architecture.md explains.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "link/transport.hpp"
#include "mesh/signature.hpp"

namespace convene::mesh {

/// Ranks compare it during bootstrap. Raise it with any change to what travels between them, the
/// choice and order of an algorithm's messages included.
inline constexpr std::uint32_t protocol_version = 7;

enum class frame_type : std::uint8_t {
  // Addressed to an operation, and carrying its signature.
  eager,  ///< A whole message, sent on credit without waiting for its receive.
  rts,    ///< Request to send: `number` is its id, the payload its size; `detail` if single-copy.
  check,  ///< Nothing but the signature.
  status_query,  ///< A check from a collective that has waited long. It asks for `status`.
  tombstone,     ///< Replaces a send that failed before its frame left; the payload says why.

  // About the RTS whose id is `number`.
  cts,             ///< Clear to send: the receiver wants the data from byte `sequence` on.
  ats,             ///< Ack to sender: the receiver has read a single-copy message.
  data,            ///< The next part of the message.
  send_failed,     ///< The send has failed; the payload says why.
  receive_failed,  ///< The receive has failed; the payload says why.

  // Agreement frames, about the RTS whose id is `number`; `detail` if that RTS was the recipient's.
  ready,      ///< The sender has received every participant's RTS.
  timestamp,  ///< The sender proposes `sequence`, which is not 0, as the operation's timestamp.
  done,       ///< The sender's part of the operation has succeeded.

  // About a context.
  open,    ///< Opens a child of the sender's context `sequence`, with key `detail` and `number`.
  failed,  ///< `number` collectives from `sequence` on have failed; the payload says why,
           ///< and `detail` that the sender knows the group to have lost a member.
  broken,  ///< The context is broken, and with `detail` aborted; the payload says why.
  vote,    ///< The payload is a `vote` on the members of this shrink's context.
  shrink_failed,  ///< The sender's attempt `number` has failed; the payload says why.
  shrinking,      ///< The sender calls shrink `sequence`, attempt `number`; the payload says why.
  excluded,       ///< The sender will never take part in a shrink of this context again.
  status,         ///< The sender has started `sequence` collectives.
  leave,          ///< As `status`, and the sender starts no more operations and opens no children;
                  ///< `detail` if it goes on in a group that a shrink of this context has made.

  credit,         ///< Returns `number` bytes of credit.
  out_of_memory,  ///< The sender has run out of memory, and the link ends next.
  unreachable,    ///< Its link to peer `number`, which may be alive, has ended; the text says why.

  // About a stream.
  stream_open,    ///< Opens stream id `number`, on the topic `sequence` of kind `detail`.
  stream_inline,  ///< A message for address `number`, labelled `sequence`; `detail` if on credit.
  stream_ack,     ///< Acknowledges `sequence` more inline messages.
  stream_close,   ///< The sender has closed its end; a payload says why it has failed.
};

struct header {
  std::uint32_t length = 0;
  frame_type type{};
  std::uint8_t detail = 0;
  std::array<std::uint8_t, 2> unused{};
  std::uint64_t context_id = 0;  ///< The sender's id for the context.
  std::uint64_t sequence = 0;    ///< A collective's number in its context, or a send's tag.
  std::uint64_t number = 0;
  signature sig{};

  /// Whether the frame was paid for with the sender's credit.
  bool uses_credit() const noexcept {
    return type == frame_type::eager || (type == frame_type::stream_inline && detail != 0);
  }

  bool is_single_copy() const noexcept { return type == frame_type::rts && detail != 0; }

  bool point_to_point() const noexcept { return sig.kind == detail::op_kind::send; }
};

static_assert(sizeof(header) == sizeof(link::frame_head));
static_assert(std::has_unique_object_representations_v<header>, "padding would leak to the wire");

/// The credit that an eager or inline message of `length` bytes takes.
constexpr std::size_t credit_for(std::size_t length) noexcept { return length + 128; }

}  // namespace convene::mesh
