#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <span>
#include <string>

namespace convene {

/// The extents of a tensor, outermost first: `shape(2, 3)`. `shape()` is a scalar.
///
/// The constructors throw `exception` (`invalid_argument`) for a negative extent, more than
/// `max_dimensions` extents, or more than `max_elements` elements.
class shape {
 public:
  static constexpr std::size_t max_dimensions = 8;
  /// Leaves room to count the bytes of any dtype in 63 bits.
  static constexpr std::size_t max_elements = (std::size_t{1} << 59) - 1;

  constexpr shape() noexcept = default;

  template <std::integral... Extents>
    requires(sizeof...(Extents) >= 1 && sizeof...(Extents) <= max_dimensions)
  constexpr shape(Extents... extents) {
    (append(static_cast<std::size_t>(extents)), ...);
  }

  constexpr explicit shape(std::span<const std::size_t> extents) {
    for (const std::size_t extent : extents) append(extent);
  }

  constexpr std::size_t dimensions() const noexcept { return dimensions_; }

  /// The product of the extents.
  constexpr std::size_t elements() const noexcept { return elements_; }

  /// Requires `dimension < dimensions()`.
  constexpr std::size_t operator[](std::size_t dimension) const noexcept {
    return extents_[dimension];
  }

  constexpr const std::size_t* begin() const noexcept { return extents_.data(); }
  constexpr const std::size_t* end() const noexcept { return extents_.data() + dimensions_; }

  friend constexpr bool operator==(const shape&, const shape&) noexcept = default;

 private:
  constexpr void append(std::size_t extent) {
    std::size_t product = 0;
    if (dimensions_ == max_dimensions || extent > max_elements ||
        __builtin_mul_overflow(elements_, extent, &product) || product > max_elements) {
      throw_bad_extent(extent);
    }
    extents_[dimensions_++] = extent;
    elements_ = product;
  }

  [[noreturn]] void throw_bad_extent(std::size_t extent) const;

  std::array<std::size_t, max_dimensions> extents_{};
  std::size_t dimensions_ = 0;
  std::size_t elements_ = 1;
};

/// For instance "[2, 3]".
std::string to_string(const shape& extents);

}  // namespace convene
