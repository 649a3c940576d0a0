#pragma once

// Serial reference results, written with none of the library's arithmetic.

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include <convene/dtype.hpp>

namespace convene::test {

using bytes = std::vector<std::byte>;

inline constexpr std::array reducible_dtypes{
    dtype::int8,   dtype::uint8,   dtype::int32,    dtype::uint32,  dtype::int64,
    dtype::uint64, dtype::float16, dtype::bfloat16, dtype::float32, dtype::float64};
inline constexpr std::array reductions{reduce_op::sum, reduce_op::product, reduce_op::min,
                                       reduce_op::max, reduce_op::average};

constexpr bool is_float(dtype type) { return type >= dtype::float16 && type <= dtype::float64; }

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
