#pragma once

#include <span>

#include "transfer/devices.hpp"

namespace convene::transfer {

/// How bytes travel: by a send or a receive on the operation's stream, or a broadcast on its lane.
struct route {
  op_kind kind;
  int peer;  ///< The rank at the other end, or a broadcast's root.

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

/// Sends or receives the elements of `tensors`, and reports progress. The tensors must have the
/// same sizes on every rank, and must last as long as `op`.
task move_elements(composed_op& op, std::span<const tensor> tensors, route way,
                   const readiness& ready);

/// Copies host memory, yielding to the loop as it goes.
task copy_bytes(composed_op& op, void* to, const void* from, std::size_t size);

/// Calls the user's progress hook, if there is one, in an upcall.
task report_progress(composed_op& op, std::size_t done, std::size_t total);

}  // namespace convene::transfer
