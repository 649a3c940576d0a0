#pragma once

// The interface between the links and the mesh. A link carries frames between two ranks, reliably
// and in order. A new kind of link implements `transport`, and calls the `endpoint` it is given.
//
// The engine owns its transports and calls them through `comm::link_set`, holding its lock, on
// whichever thread has that lock. So a transport needs no lock of its own, but it must:
// - call the endpoint only from `write`, `read`, `check` or `prepare_to_sleep`;
// - never block, and never return while the kernel still uses one of the endpoint's buffers, since
//   a cancelled operation gives its buffers back at once;
// - report a failed link by `disconnected`. An exception, its own or the endpoint's, fails the
//   whole engine, which then calls at most `write_last`, `report_on_close` and the destructor.
//
// `peer` is always a rank's number in its world.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "core/disconnection.hpp"
#include "tensor/buffer_cursor.hpp"

namespace convene::link {

/// The start of a frame, followed by `length` bytes of payload. Links do not look at the rest.
struct alignas(8) frame_head {
  std::uint32_t length;
  std::array<std::byte, 44> rest;
};

/// The unwritten part of a frame. Until some is written, `head` is a whole `frame_head`.
struct frame {
  std::span<const std::byte> head;
  kernels::buffer_cursor payload;  ///< It is at its start, and may be strided.

  std::size_t size() const noexcept { return head.size() + payload.size(); }
};

/// What a transport takes frames from and delivers them to: `mesh::protocol`, outside the tests.
class endpoint {
 public:
  /// Fills `frames` with the next frames for `peer`, stopping once they add up to `bytes`, and
  /// returns how many. They stay queued until `written`. The spans become invalid when `write`
  /// returns, at any `received` or `disconnected`, and at the next call about `peer`.
  virtual std::size_t outgoing(int peer, std::span<frame> frames, std::size_t bytes) = 0;

  /// The transport has copied the first `bytes` of what `outgoing` gave, and will write them even
  /// if their operations are cancelled. Until they are `written`, `outgoing` gives frames of the
  /// same sizes first. Only a transport that cannot take bytes back, such as TLS, calls this.
  virtual void buffered(int peer, std::size_t bytes) noexcept = 0;

  /// The first `bytes` of the latest `outgoing` for `peer` are in the kernel, ring or mailbox, and
  /// need no more calls to be sent. They may end inside a frame. This may complete a send.
  virtual void written(int peer, std::size_t bytes) = 0;

  /// Returns the final destination of the payload after `head`, for a transport that would rather
  /// read straight into it, or null. Ask again before each read: if the answer turns null, the
  /// receive has ended, and the rest must be read elsewhere. Either way, `received` must follow.
  virtual std::byte* receive_buffer(int peer, const frame_head& head) = 0;

  /// Delivers a whole frame. `payload` need only be valid during the call. Returns false if the
  /// frame breaks the protocol; the transport must then end the link with `core::malformed_frame`.
  virtual bool received(int peer, const frame_head& head, const std::byte* payload) = 0;

  /// Whether operations wait for short frames that they can take as soon as they come. A transport
  /// that would deliver one frame at a time may then deliver several.
  virtual bool awaits_short_frames() const noexcept { return false; }

  /// Reports a stall: the link has long been silent, but may recover. A shrink takes it as a hint.
  virtual void stalled(int /*peer*/) noexcept {}

  /// Reports the end of the link, after every frame that arrived on it. `outgoing` then gives
  /// nothing for `peer`. A shrink's quorum relies on `end.peer_is_gone`, so never guess it.
  virtual void disconnected(int peer, const core::disconnection& end) = 0;

 protected:
  ~endpoint() = default;
};

struct ring_pair;

/// All of one rank's links of one kind. Its destructor closes them, and each peer must notice.
class transport {
 public:
  virtual ~transport() = default;

  /// The link's name for `communicator::transport`, as a string literal. Like `max_payload`,
  /// `rings_to` and `descriptor`, it is called only when the engine adds the transport.
  virtual std::string_view name(int peer) const noexcept = 0;

  /// The size of the largest element that is reduced, so that a full frame holds whole elements.
  static constexpr std::size_t payload_multiple = 16;

  /// The largest payload of a frame: a multiple of `payload_multiple`, and the same at both ends.
  /// It must be at least 16 KiB, which a stream's inline messages rely on.
  virtual std::size_t max_payload() const noexcept = 0;

  /// Returns the link's shared-memory rings, or null. The mesh then also pushes and pops frames
  /// itself, bypassing `write` and `read`. Only one of an engine's transports may have rings.
  virtual ring_pair* rings_to(int /*peer*/) noexcept { return nullptr; }

  /// Called after the mesh has used the rings itself. Wakes the peers that sleep waiting for the
  /// frames that were pushed, or for the room that was freed.
  virtual void announce() noexcept {}

  /// Called when the endpoint has frames for a peer that is not among `writers`. The peer stays
  /// there until `outgoing` gives no more.
  void want_write(int peer) { writers_.push_back(peer); }

  bool has_writers() const noexcept { return !writers_.empty(); }

  /// Called in each poll, and after each entry, if `has_writers`. Uses `serve_writers` to send what
  /// the links will take now. Returns whether it made progress; false lets the engine sleep.
  virtual bool write() = 0;

  /// Called in a tight loop while the engine polls. Delivers up to about `step_bytes` of what has
  /// arrived, and reports the links that have ended. Returns whether it made progress.
  virtual bool read() = 0;

  /// Makes the checks that cost too much for every `read`, such as for a peer's death. Called after
  /// each sleep, and about every millisecond while the engine polls. The interval grows to 32 ms
  /// while a `close`, or a rank that is leaving, waits for its last frames to be delivered.
  virtual void check() {}

  /// Called when polls find nothing and the engine wants to sleep. Returns false if there is work
  /// already. Otherwise any later event must end the sleep: a frame, room for a blocked write, or
  /// the end of a link. That includes an event that races with this call.
  virtual bool prepare_to_sleep() = 0;

  /// Undoes `prepare_to_sleep` when the sleep has ended or was refused. It may also be called with
  /// no `prepare_to_sleep` before it.
  virtual void wake() = 0;

  /// A descriptor that becomes readable to end a sleep. The transport owns it, and the engine never
  /// reads it. -1 only for the in-process transport, which `engine::create` gives a waker instead.
  virtual int descriptor() const noexcept { return -1; }

  /// Called when the engine has run out of memory, just before the destructor. Sends `head`, with
  /// no payload, on each link that has room and is between frames. It must not call the endpoint.
  virtual void write_last(const frame_head& head) noexcept = 0;

  /// Called just before the destructor, if this rank has left because `dead_peer` has died. The
  /// frames that say so may be stuck behind data, so the peers should get it by another way, in
  /// their `disconnection`. A transport on which all see deaths in one order need do nothing.
  virtual void report_on_close(int /*dead_peer*/) noexcept {}

  /// Makes sure that `peer` never gets a `disconnection` that calls this rank gone, whether this
  /// rank closes its links or dies. It must not depend on the link's having room for a frame.
  virtual void reset_on_close(int peer) = 0;

  /// How many of the last bytes `written` to `peer` could be lost if the transport were destroyed
  /// now. A rank that is leaving polls this, to decide when it may close its links.
  virtual std::size_t undelivered(int /*peer*/) { return 0; }

 protected:
  /// The most that one call of `write` or `read` moves, give or take a frame.
  static constexpr std::size_t step_bytes = std::size_t{512} << 10;

  /// Calls `serve(peer, total)` for each of `writers` in turn, until `total` reaches `step_bytes`,
  /// and returns `total`. `serve` adds the bytes that it moves to `total`. It returns false if, and
  /// only if, `outgoing` gave no frames, which removes the peer from `writers`.
  template <class Serve>
  std::size_t serve_writers(Serve serve) {
    std::size_t total = 0;
    for (std::size_t visits = writers_.size(); visits > 0 && total < step_bytes; --visits) {
      if (next_writer_ >= writers_.size()) next_writer_ = 0;
      if (serve(writers_[next_writer_], total)) {
        ++next_writer_;
      } else {
        writers_.erase(writers_.begin() + static_cast<std::ptrdiff_t>(next_writer_));
      }
    }
    return total;
  }

  const std::vector<int>& writers() const noexcept { return writers_; }

 private:
  std::vector<int> writers_;
  std::size_t next_writer_ = 0;  // Where the next call resumes, so that no peer is starved.
};

}  // namespace convene::link
