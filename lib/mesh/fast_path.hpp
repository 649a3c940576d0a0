#pragma once

#include <span>
#include <vector>

#include "mesh/one_step.hpp"

namespace convene::mesh {

/// Whether the frames at the front of the rings are the awaited ones.
enum class ring_status { all_here, some_missing, something_else };

/// Bypasses the protocol's matching for an operation with short frames, which it writes straight
/// into the rings and reads there in place. Peers see the usual frames. It is not a member of
/// `protocol`, and all its functions are for the layers above.
class fast_path {
 public:
  explicit fast_path(peer_table& peers)
      : peers_(peers), frames_(static_cast<std::size_t>(peers.size())) {}

  /// Does a whole send with no `operation`. Returns false if it cannot go into a ring now.
  bool send(context& ctx, const signature& sig, int rank, std::uint32_t tag,
            std::span<const std::byte> data) noexcept;

  /// Writes all the frames of the context's next collective, or returns false and writes none.
  /// After success, the protocol must read no frame and begin nothing until `finish`, or
  /// `operation_tracker::begin_collective` with `sent_ahead` set.
  bool begin_collective(context& ctx, const one_step_collective& c);

  /// Begins a receive, with the same restriction on the protocol. Returns false if the context is
  /// broken, the message cannot come through a ring, or a message or receive waits on its tag.
  bool begin_receive(context& ctx, const signature& sig, int rank, std::uint32_t tag,
                     std::size_t size);

  /// Sets `payloads[rank]` for each rank whose frame has come.
  ring_status peek(std::span<const std::byte*> payloads) const noexcept;

  /// Call after `peek` has returned `all_here`. Pops the frames, and counts the operation as done.
  void finish(context& ctx);

 private:
  struct awaited_frame {
    link::ring_reader* in = nullptr;
    int rank = 0;
    header head;
  };

  void await(const context& ctx, int rank, frame_type type, std::uint64_t sequence,
             const signature& sig, std::size_t length) noexcept;

  peer_table& peers_;
  std::vector<awaited_frame> frames_;  // One for each peer.
  std::span<awaited_frame> awaited_;   // Those of `frames_` that are in use.
};

}  // namespace convene::mesh
