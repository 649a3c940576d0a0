#pragma once

#include <span>
#include <vector>

#include "link/ring.hpp"
#include "mesh/protocol.hpp"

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

/// A way past the node's matching, for an operation whose frames are short, and go straight into
/// the rings or are read where they lie there. The frames are the usual ones, so no peer can tell.
class fast_path {
 public:
  explicit fast_path(protocol& owner) noexcept : protocol_(owner) {}

  /// Does a whole send with no exchange, if it can go into a ring now.
  bool send(context& ctx, const signature& sig, int rank, std::uint32_t tag,
            std::span<const std::byte> data) noexcept;

  /// Writes the frames of the lane's next collective before it has begun, if all can go into the
  /// rings now; the message to rank r is at `data + r * stride`. The node may read no frame, and
  /// begin nothing else, until `finish`, or its `begin_collective` with `sent_ahead` set.
  bool begin_collective(context& ctx, const one_step_collective& c, const std::byte* data,
                        std::size_t stride);

  /// The same for a receive, if its message can only come next in a ring.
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

  protocol& protocol_;
  std::vector<awaited_frame> awaited_;
};

}  // namespace convene::mesh
