#pragma once

#include <memory>
#include <optional>

#include <convene/detail/op_args.hpp>

#include "core/pool.hpp"
#include "tensor/buffer_cursor.hpp"

namespace convene::comm {

/// Contiguous copies of an operation's strided host buffers, for an algorithm or a user's backend.
/// Each rank's messages are then the same however its buffers lie.
class staging {
 public:
  /// Points the buffers of `args` at the copies, and clears its layouts. If it throws `bad_alloc`,
  /// `args` are as they were.
  staging(core::pool& pool, detail::op_args& args, int rank);

  // Each copies a bounded part, and returns whether it has finished.
  bool pack_some() noexcept;
  bool unpack_some() noexcept;

 private:
  kernels::buffer_cursor input_;
  kernels::buffer_cursor output_;
  std::optional<core::pooled_array<std::byte>> memory_;
  std::byte* packed_output_ = nullptr;
};

}  // namespace convene::comm
