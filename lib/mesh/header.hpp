#pragma once

// The frames of the mesh protocol, which docs/architecture.md explains.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "link/transport.hpp"
#include "mesh/signature.hpp"

namespace convene::mesh {

/// Ranks compare it when they meet. Raise it with any change to what travels between them, the
/// choice and order of an algorithm's messages included.
inline constexpr std::uint32_t protocol_version = 7;

enum class frame_type : std::uint8_t {
  // Addressed to an operation, and carrying its signature.
  eager,  ///< A whole message, sent unasked within the budget.
  rts,    ///< One that waits: `number` is its ticket, the payload its size, `detail` if lent.
  check,  ///< Nothing but the signature.
  status_query,  ///< A check from an operation that is tired of waiting. It asks for `progress`.
  tombstone,  ///< Stands for a send that was cancelled before its frame left; the payload says why.

  // About the offer whose ticket is `number`.
  cts,             ///< The receive is posted: send the data, from byte `sequence` on.
  ats,             ///< It was lent, and has been read.
  data,            ///< The next part of the message.
  send_failed,     ///< The sender has given up; the payload says why.
  receive_failed,  ///< The receiver has; the payload says why.

  // About the tie whose ticket is `number`: from the end that made the offer, unless `detail`.
  ready,      ///< The sender has heard from all the participants.
  timestamp,  ///< It proposes `sequence`, which is not 0, as the operation's place.
  done,       ///< Its part has run to the end unharmed.

  // About a lane.
  open,    ///< The sender opens id `number`, of kind `detail`, of the lane it calls `sequence`.
  failed,  ///< `number` collectives from `sequence` on have failed; the payload says why,
           ///< and `detail` that the sender knows the group to have lost a member.
  broken,  ///< It is unusable, and with `detail` its lanes are too; the payload says why.
  vote,    ///< The payload is a `vote` on the members of this lane, which is a shrink's.
  shrink_failed,  ///< The sender has given up attempt `number` at that; the payload says why.
  shrinking,      ///< It has made that `call_number` on this lane; the payload says why.
  excluded,       ///< It will never take part in a shrink of this lane again.
  status,         ///< The sender has started `sequence` collectives.
  leave,          ///< The same, and it will start no more operations and open no more lanes;
                  ///< `detail` if it goes on in a group that a shrink of this lane has made.

  credit,         ///< `number` bytes of the budget are free again.
  out_of_memory,  ///< The sender has run out of memory, and the link ends next.
  unreachable,    ///< Its link to peer `number`, which may be alive, has ended; the text says why.

  // About a line.
  stream_open,    ///< The sender opens one with ticket `number`, on topic `sequence` of kind
                  ///< `detail`.
  stream_inline,  ///< For the line at `number`, with label `sequence`; `detail` if within the
                  ///< budget.
  stream_ack,     ///< The sender acknowledges `sequence` more of its notes.
  stream_close,   ///< The sender has finished with that line; a payload says why it has failed.
};

struct header {
  std::uint32_t length = 0;
  frame_type type{};
  std::uint8_t detail = 0;
  std::array<std::uint8_t, 2> unused{};
  std::uint64_t context_id = 0;  ///< The sender's name for it.
  std::uint64_t sequence = 0;    ///< A collective's number on its lane, or a send's tag.
  std::uint64_t number = 0;
  signature sig{};

  /// Whether it was sent unasked, within the budget.
  bool uses_credit() const noexcept {
    return type == frame_type::eager || (type == frame_type::stream_inline && detail != 0);
  }

  bool is_single_copy() const noexcept { return type == frame_type::rts && detail != 0; }

  bool point_to_point() const noexcept { return sig.kind == detail::op_kind::send; }
};

static_assert(sizeof(header) == sizeof(link::frame_head));
static_assert(std::has_unique_object_representations_v<header>, "padding would leak to the wire");

/// What an unasked message of `length` bytes takes from the budget.
constexpr std::size_t credit_for(std::size_t length) noexcept { return length + 128; }

}  // namespace convene::mesh
