#pragma once

// The mesh's view of an operation and of its sends and receives. The caller owns these objects, and
// keeps them in place until they are done or their operation has ended.

#include <cstddef>
#include <cstdint>

#include <convene/error.hpp>

#include "core/list.hpp"
#include "link/remote_memory.hpp"
#include "mesh/frames.hpp"
#include "mesh/quota_charge.hpp"
#include "tensor/buffer_cursor.hpp"

namespace convene::mesh {

using core::hook;
using core::is_linked;
using core::list;
using core::sweep_list;
using core::unlink;
using kernels::buffer_cursor;

// Tags for the intrusive hooks, so that an object can be in one list of each kind at once.
struct in_mesh;   // The list of all such objects, which owns them.
struct in_queue;  // The queue in which the object waits.
struct in_owner;  // A list in the context, operation or stream that the object belongs to.
struct in_sweep;  // The sweeper's lists of contexts.

/// In place of a peer or a rank: whichever comes first.
inline constexpr int any_peer = -1;

class one_step_receive;
class protocol;
struct agreement_request;
struct operation;
struct context;
struct stream;
struct request;

/// A frame waiting to be written.
struct outgoing : hook<in_queue> {
  header head;
  const std::byte* payload = nullptr;  ///< Null if it is the next bytes of a request's `buffer`.
  bool is_control = false;  ///< True if the send queue owns the frame, false if it is a `request`.
};

/// Takes a message's bytes as they arrive, straight from the link.
class consumer {
 public:
  /// `bytes` are whole elements, and belong at `receive.buffer.offset()`. Returns false to have
  /// them copied there as usual.
  virtual bool consume(const request& receive, std::span<const std::byte> bytes) = 0;

 protected:
  ~consumer() = default;
};

/// One send or receive of a message. While it is not `done`, only the protocol writes its fields:
/// `sender` for a send, `matcher` and then `receiver` for a receive, and `operation_tracker` to end
/// either. A receive uses `outgoing` only for its hook.
struct request : outgoing, hook<in_owner> {
  enum class phase : std::uint8_t {
    idle,      ///< Unused, or done.
    queued,    ///< A send whose first frame has not been written whole.
    rts_sent,  ///< A send that waits for its CTS or ATS.
    sending,   ///< A send that has received its CTS.
    posted,    ///< A receive that has not matched, or a send to an absent peer.
    cts_sent,  ///< A receive that waits for data.
    reading,   ///< A receive that reads its message in the sender's memory.
    matched,   ///< An agreement request that has matched its peer's RTS.
  };

  bool done() const noexcept { return state == phase::idle; }

  /// A single-copy receive's whole message while it can be read in place, or else null. What is
  /// read there is valid only if the receive later succeeds.
  const std::byte* in_view() const noexcept {
    return state == phase::reading ? remote.view : nullptr;
  }

  /// The payload of a send's frame.
  buffer_cursor frame_payload() const noexcept {
    return payload != nullptr ? buffer_cursor(payload, head.length) : buffer.part(head.length);
  }

  phase state = phase::idle;
  int rank = 0;  ///< The other end, in the context's group.
  int peer = 0;  ///< The other end, in the mesh.
  buffer_cursor buffer;
  std::uint64_t rts_id = 0;
  link::remote_memory::region remote;  ///< A single-copy receive's message.
  consumer* sink = nullptr;
  operation* owner = nullptr;
};

/// A view of a frame for a receive or a stream, either just received or an `unexpected_frame`.
struct incoming {
  int peer;
  const header& head;
  std::uint64_t size;  ///< The whole message's size.
  const std::byte* payload;
  const error& failure;  ///< Set if the send has failed.
};

/// A frame that came before its receive. An eager or inline message's payload follows it in memory.
struct unexpected_frame : hook<in_mesh>, hook<in_queue> {
  std::byte* payload() noexcept { return reinterpret_cast<std::byte*>(this + 1); }
  std::size_t stored() const noexcept { return stored_for(head); }
  static std::size_t stored_for(const header& h) noexcept {
    return h.type == frame_type::eager || h.type == frame_type::stream_inline ? h.length : 0;
  }

  header head;
  int peer = 0;
  std::uint64_t size = 0;
  std::uint64_t arrival = 0;  ///< Greater than that of any frame that came before it.
  error failure;              ///< Set if the send has failed.
  quota_charge charge;
};

/// Posted receives and unexpected messages, which match first in, first out for each peer.
struct match_queues {
  list<request, in_queue> posted;
  list<unexpected_frame, in_queue> unexpected;
};

/// One collective, send, receive, shrink or watch.
struct operation : hook<in_queue>, hook<in_owner> {
  /// Whether an operation's data goes through a backend, and if so how it may fail.
  enum class offload_state : std::uint8_t {
    none,         ///< The data goes through the mesh.
    independent,  ///< It can fail at any moment, like any other.
    uncommitted,  ///< It awaits `commit`. If it fails first, it notifies each of its peers.
    committed,    ///< Other ranks may have started it, so its failure aborts its group.
    rolled_back,  ///< It has failed on a rank that never committed, so none has started it.
  };

  /// Which of the operation's large messages the receivers may read in this rank's memory.
  enum class exposure : std::uint8_t { any, arena_only, none };

  bool is_offloaded() const noexcept { return offload != offload_state::none; }
  bool point_to_point() const noexcept { return sig.kind == detail::op_kind::send; }
  bool collective() const noexcept { return is_collective(sig.kind); }

  /// Whether a collective has heard from the previous rank, and written any check to the next.
  bool checked() const noexcept { return check_received && own.done(); }

  /// Adds `req` to `requests`. `other` is the peer at its other end.
  void track(request& req, int other, const buffer_cursor& buffer, request::phase state) noexcept {
    req.owner = this;
    req.peer = other;
    req.buffer = buffer;
    req.state = state;
    requests.push_back(req);
  }

  // Set by `operation_tracker` (`survivor_vote` begins a shrink). The caller may also set
  // `on_stream` beforehand, and replace `failure` once the protocol is done with it.
  signature sig;
  context* ctx = nullptr;  ///< Null before the operation has begun and after it has ended.
  std::uint64_t sequence = 0;
  /// For a send or receive, whose `sequence` is its tag. `matcher` replaces `any_peer` at the
  /// match.
  int peer = 0;
  std::uint64_t posted_order = 0;  ///< `matcher` numbers the receives that have to wait.
  stream* on_stream = nullptr;     ///< Its stream, if any; valid only until its request is posted.
  error failure;

  list<request, in_owner> requests;  ///< The requests that are not done.
  match_queues messages;             ///< A collective's queues, which `matcher` fills.
  request own;  ///< A collective's check. A send or receive may use it as its request.
  one_step_receive* one_step = nullptr;  ///< Set while it is posted, in place of any request.

  // Set by the caller. `offload_tracker` and `operation_tracker` then advance `offload`.
  offload_state offload = offload_state::none;
  exposure exposes = exposure::any;
  bool sent_ahead = false;    ///< Its frames have gone in one step, so `send` does nothing.
  bool bypass_cache = false;  ///< The buffers are so large that writes should bypass the cache.

  // After the operation has begun, `sender` sets the first two, and `matcher` the last.
  bool check_sent = false;
  bool wrote_to_kernel = false;  ///< One of its frames may still be in this host's kernel.
  bool check_received = false;

  /// How far `status_queries` has got with a collective.
  struct {
    bool is_made = false;          ///< This rank has surveyed the others.
    int asked_by = core::no_peer;  ///< The first peer that has sent it a `status_query`.
  } survey;
};

}  // namespace convene::mesh
