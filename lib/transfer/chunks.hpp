#pragma once

#include <span>

#include "transfer/devices.hpp"

namespace convene::transfer {

/// Which way bytes go: on the composed operation's stream, or by a broadcast on its lane.
struct route {
  op_kind kind;
  int peer;  ///< Or the root.

  static route on_stream(const composed_op& op, op_kind kind) noexcept {
    return {kind, op.stream.peer()};
  }

  bool leaves(int rank) const noexcept {
    return kind == op_kind::broadcast ? rank == peer : kind == op_kind::send;
  }

  detail::op_args carrying(const tensor_view& bytes, const options& opts = {}) const noexcept {
    if (kind == op_kind::send) return {kind, bytes, {}, peer, opts};
    return {kind, {}, bytes, peer, opts};
  }
};

/// Moves the elements of `tensors`, whose sizes are the same at every end, and reports progress.
/// They must last as long as `op`.
task move_elements(composed_op& op, std::span<const tensor> tensors, route way,
                   const readiness& ready);

/// Copies on the host, in slices.
task copy_bytes(composed_op& op, void* to, const void* from, std::size_t size);

task report_progress(composed_op& op, std::size_t done, std::size_t total);

}  // namespace convene::transfer
