#pragma once

#include <span>
#include <vector>

#include "mesh/peer_table.hpp"

namespace convene::mesh {

/// A collective of one step, in which all messages have the same size.
struct one_step_collective {
  static constexpr int all = -1;

  bool flows(int from, int to) const noexcept {
    return (sender == all || sender == from) && (receiver == all || receiver == to);
  }

  signature sig;
  std::size_t size = 0;
  int sender = all;
  int receiver = all;
};

/// What is at the front of the rings.
enum class ring_status { all_here, some_missing, something_else };

/// Bypasses the protocol's matching, for an operation whose frames are short, and are written
/// straight into the rings or read in place there. Peers see only the usual frames.
class fast_path {
 public:
  explicit fast_path(peer_table& peers) noexcept : peers_(peers) {}

  /// Does a whole send with no `operation`, if it can go into a ring now.
  bool send(context& ctx, const signature& sig, int rank, std::uint32_t tag,
            std::span<const std::byte> data) noexcept;

  /// Writes the frames of the context's next collective before it has begun, if all fit the rings
  /// now; the message to rank r is at `data + r * stride`. The protocol may then read no frame, and
  /// begin nothing else, until `finish`, or `operation_tracker::begin_collective` with `sent_ahead`
  /// set.
  bool begin_collective(context& ctx, const one_step_collective& c, const std::byte* data,
                        std::size_t stride);

  /// Begins a receive, on the same terms, if its message can only come next in a ring.
  bool begin_receive(context& ctx, const signature& sig, int rank, std::uint32_t tag,
                     std::size_t size);

  /// Sets `payloads[rank]` for each rank whose frame has come.
  ring_status peek(std::span<const std::byte*> payloads) const noexcept;

  /// After `all_here`: takes the frames, and counts the operation as done.
  void finish(context& ctx);

 private:
  struct awaited_frame {
    link::ring_reader* in;
    int rank;
    header head;
  };

  peer_table& peers_;
  std::vector<awaited_frame> awaited_;
};

}  // namespace convene::mesh
