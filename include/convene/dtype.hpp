#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <type_traits>

namespace convene {

/// The type of a tensor's elements. The last four can be moved but not reduced.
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
};

/// How a reduction combines elements. Integers wrap, and their average is the wrapped sum divided
/// by the number of ranks, truncated toward zero. `min` and `max` keep NaN.
enum class reduce_op { sum, product, min, max, average };

/// The bytes in one element; 0 if `type` is not one of the enumerators.
constexpr std::size_t size_of(dtype type) noexcept {
  switch (type) {
    case dtype::int8:
    case dtype::uint8:
    case dtype::boolean:
    case dtype::float8_e4m3:
    case dtype::float8_e5m2:
      return 1;
    case dtype::int16:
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
      return 8;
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
  if (!std::is_integral_v<T>) return std::nullopt;
  if (sizeof(T) == 1) return is_signed ? dtype::int8 : dtype::uint8;
  if (sizeof(T) == 2 && is_signed) return dtype::int16;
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
