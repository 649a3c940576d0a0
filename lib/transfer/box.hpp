#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <optional>
#include <string>
#include <vector>

#include <convene/shape.hpp>

namespace convene::transfer {

/// The elements of a tensor whose index in each dimension is from `begin` up to `end`.
struct box {
  box() noexcept = default;
  box(const shape& offset, const shape& extents) noexcept;

  std::size_t extent(std::size_t dimension) const noexcept {
    return end[dimension] - begin[dimension];
  }
  std::size_t elements() const noexcept;
  shape extents() const;
  /// Where it begins within `outer`.
  shape offset_in(const box& outer) const;
  bool contains(const box& inner) const noexcept;

  friend auto operator<=>(const box&, const box&) = default;

  std::size_t dimensions = 0;
  std::array<std::size_t, shape::max_dimensions> begin{};
  std::array<std::size_t, shape::max_dimensions> end{};
};

/// The elements that both have, if there are any.
std::optional<box> intersection(const box& a, const box& b) noexcept;

/// Appends boxes that together are `whole` without `part`, which it must contain.
void append_difference(box whole, const box& part, std::vector<box>& rest);

/// For instance "[40:80, 0:25]".
std::string to_text(const box& b);

}  // namespace convene::transfer
