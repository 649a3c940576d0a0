#pragma once

// Serial reference results, written with none of the library's arithmetic.

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include <convene/dtype.hpp>

namespace convene::test {

using bytes = std::vector<std::byte>;

inline constexpr std::array reducible_dtypes{dtype::int8,
                                             dtype::uint8,
                                             dtype::int32,
                                             dtype::uint32,
                                             dtype::int64,
                                             dtype::uint64,
                                             dtype::float16,
                                             dtype::bfloat16,
                                             dtype::float32,
                                             dtype::float64,
                                             dtype::int16,
                                             dtype::uint16,
                                             dtype::boolean,
                                             dtype::complex64,
                                             dtype::complex128,
                                             dtype::indexed_float32,
                                             dtype::indexed_float64,
                                             dtype::indexed_int32,
                                             dtype::indexed_int64};
inline constexpr std::array reductions{reduce_op::sum,    reduce_op::product, reduce_op::min,
                                       reduce_op::max,    reduce_op::average, reduce_op::bit_and,
                                       reduce_op::bit_or, reduce_op::bit_xor};

constexpr bool is_float(dtype type) { return type >= dtype::float16 && type <= dtype::float64; }
constexpr bool is_complex(dtype type) {
  return type == dtype::complex64 || type == dtype::complex128;
}
constexpr bool is_indexed(dtype type) {
  return type >= dtype::indexed_float32 && type <= dtype::indexed_int64;
}
constexpr bool is_bitwise(reduce_op op) { return op >= reduce_op::bit_and; }

/// Whether one of the `reducible_dtypes` has the reduction `op`.
constexpr bool has_reduction(dtype type, reduce_op op) {
  if (is_complex(type)) return op == reduce_op::sum || op == reduce_op::average;
  if (is_indexed(type)) return op == reduce_op::min || op == reduce_op::max;
  if (type == dtype::boolean) return op != reduce_op::average;
  return !is_float(type) || !is_bitwise(op);
}

std::uint64_t mix(std::uint64_t value);

/// Bytes that depend only on `seed`. Read as floats, they include NaNs, infinities and subnormals.
bytes random_bytes(std::size_t size, std::uint64_t seed);

/// Elements whose reduction over up to 8 ranks is the same in any order.
bytes orderless_elements(dtype type, std::size_t count, std::uint64_t seed);

/// Floats whose reduction depends on the order.
bytes rough_floats(dtype type, std::size_t count, std::uint64_t seed);

/// Rounds each value to the nearest value of a float dtype, ties to even.
bytes to_floats(dtype type, std::span<const double> values);
double float_at(dtype type, const bytes& data, std::size_t index);

/// The reduction of `inputs`, one for each rank, folded in rank order.
bytes fold(dtype type, reduce_op op, const std::vector<bytes>& inputs);

}  // namespace convene::test
