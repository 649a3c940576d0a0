#pragma once

#include <span>
#include <vector>

#include "mesh/peer_table.hpp"

namespace convene::mesh {

/// A collective of one step, in which all messages have the same size.
struct one_step_collective {
  static constexpr int all = -1;

  /// Whether rank `from` sends a message to rank `to`.
  bool flows(int from, int to) const noexcept {
    return (sender == all || sender == from) && (receiver == all || receiver == to);
  }

  signature sig;
  std::size_t size = 0;
  int sender = all;
  int receiver = all;
};

/// Whether the frames at the front of the rings are the awaited ones.
enum class ring_status { all_here, some_missing, something_else };

/// Bypasses the protocol's matching for an operation with short frames, which it writes straight
/// into the rings and reads there in place. Peers see the usual frames. It is not a member of
/// `protocol`, and all its functions are for the layers above.
class fast_path {
 public:
  explicit fast_path(peer_table& peers) noexcept : peers_(peers) {}

  /// Does a whole send with no `operation`. Returns false if it cannot go into a ring now.
  bool send(context& ctx, const signature& sig, int rank, std::uint32_t tag,
            std::span<const std::byte> data) noexcept;

  /// Writes all the frames of the context's next collective, or returns false and writes none. The
  /// message to rank r is at `data + r * stride`. After success, the protocol must read no frame
  /// and begin nothing until `finish`, or `operation_tracker::begin_collective` with `sent_ahead`
  /// set.
  bool begin_collective(context& ctx, const one_step_collective& c, const std::byte* data,
                        std::size_t stride);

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
    link::ring_reader* in;
    int rank;
    header head;
  };

  peer_table& peers_;
  std::vector<awaited_frame> awaited_;
};

}  // namespace convene::mesh
