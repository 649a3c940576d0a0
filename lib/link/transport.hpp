#pragma once

// What the links and the layer above them ask of each other. A link carries frames between two
// ranks, reliably and in order. No call here blocks, and none leaves the kernel holding a buffer.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "core/disconnection.hpp"

namespace convene::link {

/// The start of a frame, followed by `length` bytes of payload. Links do not look at the rest.
struct alignas(8) frame_head {
  std::uint32_t length;
  std::array<std::byte, 44> rest;
};

/// What is still to be written of a frame.
struct frame {
  std::span<const std::byte> head;
  std::span<const std::byte> payload;

  std::size_t size() const noexcept { return head.size() + payload.size(); }
};

/// The source and sink of frames.
class endpoint {
 public:
  /// Fills `frames` with the next ones for `peer`, stopping once they add up to `bytes`, and
  /// returns how many. They stay valid, and unconsumed, until the next call that concerns `peer`.
  virtual std::size_t outgoing(int peer, std::span<frame> frames, std::size_t bytes) = 0;

  /// The first `bytes` of what `outgoing` gave will be written whatever happens. Until they are
  /// `written`, `outgoing` gives frames of the same sizes first.
  virtual void buffered(int peer, std::size_t bytes) noexcept = 0;

  /// The first `bytes` of what `outgoing` gave are in the kernel or the ring.
  virtual void written(int peer, std::size_t bytes) = 0;

  /// Where the payload that follows `head` will end up, if the link may put it there itself. Ask
  /// before each read: once it turns null, the payload is no longer wanted.
  virtual std::byte* receive_buffer(int peer, const frame_head& head) = 0;

  /// A whole frame has arrived. Returns false if it breaks the protocol.
  virtual bool received(int peer, const frame_head& head, const std::byte* payload) = 0;

  /// The link has been silent for long, though it may yet recover.
  virtual void stalled(int /*peer*/) noexcept {}

  /// The link has ended, after all the frames that it carried.
  virtual void disconnected(int peer, const core::disconnection& end) = 0;

 protected:
  ~endpoint() = default;
};

struct ring_pair;

/// All of one rank's links of one kind.
class transport {
 public:
  virtual ~transport() = default;

  /// As `communicator::transport` gives it. The text is a literal.
  virtual std::string_view name(int peer) const noexcept = 0;

  /// No element that is reduced is larger, so a full frame holds whole elements.
  static constexpr std::size_t payload_multiple = 8;

  /// The largest payload of a frame: a multiple of `payload_multiple`, and the same at both ends.
  virtual std::size_t max_payload() const noexcept = 0;

  /// The link's rings, if it has them. The endpoint may use them itself, and then calls `announce`.
  virtual ring_pair* rings_to(int /*peer*/) noexcept { return nullptr; }

  /// Wakes the peers that wait for what has been written to the rings, or for the room made.
  virtual void announce() noexcept {}

  /// There are frames for `peer`. It is served until `outgoing` has no more.
  void want_write(int peer) { writers_.push_back(peer); }

  bool has_writers() const noexcept { return !writers_.empty(); }

  /// Each does a bounded amount, and returns whether it did anything.
  virtual bool write() = 0;
  virtual bool read() = 0;

  /// Looks for events that `read` is too hurried for. Called about every millisecond.
  virtual void check() {}

  /// Arranges for the next event to end a sleep. Returns false if there is work already.
  virtual bool prepare_to_sleep() = 0;
  virtual void wake() = 0;

  /// Becomes readable to end a sleep; -1 if the transport has another way.
  virtual int descriptor() const noexcept { return -1; }

  /// Writes a frame with no payload to every peer whose link has room for it now, without asking
  /// the endpoint. Only destruction may follow.
  virtual void write_last(const frame_head& head) noexcept = 0;

  /// How many of the latest bytes that were written to `peer` destroying the transport might lose.
  virtual std::size_t undelivered(int /*peer*/) { return 0; }

 protected:
  /// The most that one call of `write` or `read` moves, give or take a frame.
  static constexpr std::size_t step_bytes = std::size_t{512} << 10;

  /// Calls `serve(peer, total)` for the peers that may have frames, in turn, until `total` reaches
  /// `step_bytes`. `serve` returns false when, and only when, `outgoing` gave none.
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
  std::size_t next_writer_ = 0;
};

}  // namespace convene::link
