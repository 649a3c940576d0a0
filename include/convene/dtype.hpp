#pragma once

#include <complex>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

namespace convene {

/// The type of a tensor's elements. Floats of 8 bits or fewer can be moved but not reduced. These
/// values are sent between ranks, so a new one goes last.
enum class dtype {
  int8,
  uint8,
  int32,
  uint32,
  int64,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  int16,
  boolean,
  float8_e4m3,
  float8_e5m2,
  uint16,
  complex64,
  complex128,
  float8_e4m3fnuz,
  float8_e5m2fnuz,
  float8_e8m0,
  float4_e2m1x2,  ///< An element is one byte, which holds two values.
  indexed_float32,
  indexed_float64,
  indexed_int32,
  indexed_int64,
};

/// How a reduction combines elements. Integers wrap, and their average is the wrapped sum divided
/// by the number of ranks, truncated toward zero. `min` and `max` keep NaN.
///
/// The bitwise ones are for integers and `boolean`. For `boolean`, `sum` and `max` are a logical
/// or, `product` and `min` a logical and, and there is no `average`. Complex numbers have only
/// `sum` and `average`, and `indexed` values only `min` and `max`.
enum class reduce_op { sum, product, min, max, average, bit_and, bit_or, bit_xor };

/// A value and where it was found. `reduce_op::max` and `min` pick the best value together with its
/// index, and of equal values the one with the lowest index. NaN wins over any number. `T` is
/// `float`, `double`, or a signed integer of 32 or 64 bits.
template <class T>
  requires std::is_signed_v<T> && (sizeof(T) == 4 || sizeof(T) == 8)
struct indexed {
  /// As wide as the value, so that there is no padding.
  using index_type = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;

  T value;
  index_type index;

  friend constexpr bool operator==(const indexed&, const indexed&) noexcept = default;
};

/// The bytes in one element; 0 if `type` is not one of the enumerators.
constexpr std::size_t size_of(dtype type) noexcept {
  switch (type) {
    case dtype::int8:
    case dtype::uint8:
    case dtype::boolean:
    case dtype::float8_e4m3:
    case dtype::float8_e5m2:
    case dtype::float8_e4m3fnuz:
    case dtype::float8_e5m2fnuz:
    case dtype::float8_e8m0:
    case dtype::float4_e2m1x2:
      return 1;
    case dtype::int16:
    case dtype::uint16:
    case dtype::float16:
    case dtype::bfloat16:
      return 2;
    case dtype::int32:
    case dtype::uint32:
    case dtype::float32:
      return 4;
    case dtype::int64:
    case dtype::uint64:
    case dtype::float64:
    case dtype::complex64:
    case dtype::indexed_float32:
    case dtype::indexed_int32:
      return 8;
    case dtype::complex128:
    case dtype::indexed_float64:
    case dtype::indexed_int64:
      return 16;
  }
  return 0;
}

/// The enumerator's name.
std::string_view to_string(dtype type) noexcept;
std::string_view to_string(reduce_op op) noexcept;

namespace detail {

/// The dtype that holds a `T`, if there is one.
template <class T>
constexpr std::optional<dtype> find_dtype() noexcept {
  constexpr bool is_signed = std::is_signed_v<T>;
  if (std::is_same_v<T, bool>) return dtype::boolean;
  if (std::is_same_v<T, char> || std::is_same_v<T, std::byte>) return dtype::uint8;
  if (std::is_same_v<T, float>) return dtype::float32;
  if (std::is_same_v<T, double>) return dtype::float64;
  if (std::is_same_v<T, std::complex<float>>) return dtype::complex64;
  if (std::is_same_v<T, std::complex<double>>) return dtype::complex128;
  if (std::is_same_v<T, indexed<float>>) return dtype::indexed_float32;
  if (std::is_same_v<T, indexed<double>>) return dtype::indexed_float64;
  if (std::is_same_v<T, indexed<int>> || std::is_same_v<T, indexed<long>> ||
      std::is_same_v<T, indexed<long long>>) {
    return sizeof(T) == 8 ? dtype::indexed_int32 : dtype::indexed_int64;
  }
  if (!std::is_integral_v<T>) return std::nullopt;
  if (sizeof(T) == 1) return is_signed ? dtype::int8 : dtype::uint8;
  if (sizeof(T) == 2) return is_signed ? dtype::int16 : dtype::uint16;
  if (sizeof(T) == 4) return is_signed ? dtype::int32 : dtype::uint32;
  if (sizeof(T) == 8) return is_signed ? dtype::int64 : dtype::uint64;
  return std::nullopt;
}

template <class T>
concept element = find_dtype<std::remove_const_t<T>>().has_value();

}  // namespace detail

/// The dtype of a C++ type. `char` and `std::byte` are `uint8`.
template <detail::element T>
inline constexpr dtype dtype_of = *detail::find_dtype<std::remove_const_t<T>>();

}  // namespace convene
