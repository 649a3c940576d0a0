#pragma once

#include <cstddef>
#include <span>

#include <convene/dtype.hpp>

namespace convene::kernels {

/// The most that is copied or reduced without returning to the poller. It takes about 50 µs.
inline constexpr std::size_t slice_bytes = std::size_t{256} << 10;

/// An operation whose buffers add up to more than this bypasses the caches, since writing through
/// them would only evict what they hold.
inline constexpr std::size_t cached_bytes = std::size_t{16} << 20;

/// A `memcpy` for buffers that another core may have used last. They must not overlap. With
/// `bypass_cache`, a large copy uses non-temporal stores.
void copy(std::byte* to, std::span<const std::byte> from, bool bypass_cache) noexcept;
inline constexpr std::size_t smallest_bypassing_copy = std::size_t{8} << 10;

/// A `memcpy` that meanwhile prefetches as many bytes at `upcoming`.
void copy_and_prefetch(std::byte* to, std::span<const std::byte> from,
                       const std::byte* upcoming) noexcept;

/// Folds `count` elements of `sources` into `out`, from left to right, and divides the result by
/// `divisor`. `out` may be one of the sources; nothing need be aligned.
///
/// 16-bit floats are folded in float32 and rounded once, to nearest even. Every NaN that comes out
/// is the same NaN, so the bits do not depend on the processor, on the thread's floating-point
/// mode, or on how a buffer is divided.
using fold_function = void (*)(std::byte* out, std::span<const std::byte* const> sources,
                               std::size_t count, int divisor);

/// Whether there is a kernel for `op` on `type`. Requires that `op` is one of the enumerators.
constexpr bool can_reduce(dtype type, reduce_op op) noexcept {
  switch (type) {
    case dtype::int8:
    case dtype::uint8:
    case dtype::int16:
    case dtype::uint16:
    case dtype::int32:
    case dtype::uint32:
    case dtype::int64:
    case dtype::uint64:
      return true;
    case dtype::float16:
    case dtype::bfloat16:
    case dtype::float32:
    case dtype::float64:
      return op <= reduce_op::average;
    case dtype::boolean:
      return op != reduce_op::average;
    case dtype::complex64:
    case dtype::complex128:
      return op == reduce_op::sum || op == reduce_op::average;
    case dtype::indexed_float32:
    case dtype::indexed_float64:
    case dtype::indexed_int32:
    case dtype::indexed_int64:
      return op == reduce_op::min || op == reduce_op::max;
    default:
      return false;
  }
}

/// The bitwise reduction that `op` amounts to on values that are 0 or 1.
constexpr reduce_op on_booleans(reduce_op op) noexcept {
  if (op == reduce_op::sum || op == reduce_op::max) return reduce_op::bit_or;
  if (op == reduce_op::product || op == reduce_op::min) return reduce_op::bit_and;
  return op;
}

constexpr bool is_half(dtype type) noexcept {
  return type == dtype::float16 || type == dtype::bfloat16;
}

/// The `divisor` that completes `op` over `ranks` values.
constexpr int divisor_of(reduce_op op, int ranks) noexcept {
  return op == reduce_op::average ? ranks : 1;
}

/// Returns the fastest kernel that this processor can run. Requires `can_reduce`. The kernel for
/// `average` is a sum, which the caller completes by passing `divisor_of`.
fold_function find_fold(dtype type, reduce_op op) noexcept;

/// Does a whole reduction. Together, `sources` must account for the inputs of all `ranks` ranks.
inline void reduce(dtype type, reduce_op op, int ranks, std::byte* out,
                   std::span<const std::byte* const> sources, std::size_t count) {
  find_fold(type, op)(out, sources, count, divisor_of(op, ranks));
}

/// Kernels that sum `half` into float32 (widen), and float32 into `half` (narrow). Given one
/// source, they only convert.
fold_function find_widen(dtype half) noexcept;
fold_function find_narrow(dtype half) noexcept;

}  // namespace convene::kernels
