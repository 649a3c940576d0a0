#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <type_traits>

#include <convene/device.hpp>
#include <convene/dtype.hpp>

namespace convene {

/// A timeout that never expires.
inline constexpr std::chrono::nanoseconds forever = std::chrono::nanoseconds::max();

/// The optional arguments of an operation: `{.op = reduce_op::max, .timeout = 2s}`. An operation
/// ignores those that do not apply to it. New members are only ever added at the end.
struct options {
  /// How reductions combine elements.
  reduce_op op = reduce_op::sum;

  /// Sends and receives match in order, per peer and tag.
  std::uint32_t tag = 0;

  /// Counted from initiation. Unset, it is `config::timeout`, or none for a send or receive.
  std::optional<std::chrono::nanoseconds> timeout = std::nullopt;

  /// Reduce in rank order, so that the bits do not depend on the size, link or algorithm.
  /// It is `unsupported` on a GPU.
  bool reproducible = false;

  /// For device tensors: the operation touches its buffers only after the work that is queued on
  /// this stream at initiation, and waits for no later work. Null is the legacy default stream.
  cuda_stream stream = nullptr;

  /// If set, the operation comes after this event instead, and initiating it makes no call to CUDA.
  /// Record it first, and leave it alone until the operation completes. A pointer that is not on
  /// the rank's GPU is then found too late to spare the group, which breaks.
  cuda_event after = nullptr;
};

// g++ 12 destroys an aggregate temporary of a co_await expression twice.
static_assert(std::is_trivially_destructible_v<options>);

}  // namespace convene
