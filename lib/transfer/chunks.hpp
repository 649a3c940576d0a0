#pragma once

#include <span>

#include "tensor/buffer_cursor.hpp"
#include "transfer/devices.hpp"

namespace convene::transfer {

/// How bytes travel: by a send or a receive on the operation's stream or lane, or by a broadcast.
struct route {
  op_kind kind;
  int peer;                 ///< The rank at the other end, or a broadcast's root.
  bool is_on_lane = false;  ///< For a send or a receive.

  static route on_lane(op_kind kind, int peer) noexcept { return {kind, peer, true}; }
  static route on_stream(const composed_op& op, op_kind kind) noexcept {
    return {kind, op.stream.peer()};
  }

  /// Whether the bytes leave `rank`, rather than arrive there.
  bool leaves(int rank) const noexcept {
    return kind == op_kind::broadcast ? rank == peer : kind == op_kind::send;
  }

  /// The arguments of a sub-operation that moves `bytes` by this route.
  detail::op_args carrying(const tensor_view& bytes, const options& opts = {}) const noexcept {
    if (kind == op_kind::send) return {kind, bytes, {}, peer, opts};
    return {kind, {}, bytes, peer, opts};
  }
};

/// Sends or receives the elements of `buffers`, and reports progress. The entries must have the
/// same sizes on every rank, and must last as long as `op`.
task move_elements(composed_op& op, const detail::buffer_list& buffers, route way,
                   const readiness& ready);

/// Copies a message in host memory, yielding to the loop as it goes. The two may be the very same.
task copy_elements(composed_op& op, kernels::buffer_cursor to, kernels::buffer_cursor from);

/// Calls the user's progress hook, if there is one, in an upcall.
task report_progress(composed_op& op, std::size_t done, std::size_t total);

}  // namespace convene::transfer
