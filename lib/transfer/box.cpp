#include "transfer/box.hpp"

#include <fmt/format.h>

namespace convene::transfer {

box::box(const shape& offset, const shape& extents) noexcept : dimensions(extents.dimensions()) {
  for (std::size_t d = 0; d < dimensions; ++d) {
    begin[d] = offset[d];
    end[d] = offset[d] + extents[d];
  }
}

std::size_t box::elements() const noexcept {
  std::size_t product = 1;
  for (std::size_t d = 0; d < dimensions; ++d) product *= extent(d);
  return product;
}

shape box::extents() const {
  std::array<std::size_t, shape::max_dimensions> all{};
  for (std::size_t d = 0; d < dimensions; ++d) all[d] = extent(d);
  return shape(std::span(all).first(dimensions));
}

shape box::offset_in(const box& outer) const {
  box before = outer;
  before.end = begin;
  return before.extents();
}

bool box::contains(const box& inner) const noexcept {
  for (std::size_t d = 0; d < dimensions; ++d) {
    if (inner.begin[d] < begin[d] || inner.end[d] > end[d]) return false;
  }
  return inner.dimensions == dimensions;
}

std::optional<box> intersection(const box& a, const box& b) noexcept {
  box common = a;
  for (std::size_t d = 0; d < a.dimensions; ++d) {
    common.begin[d] = std::max(a.begin[d], b.begin[d]);
    common.end[d] = std::min(a.end[d], b.end[d]);
    if (common.begin[d] >= common.end[d]) return std::nullopt;
  }
  return common;
}

/// The outer dimensions are cut first, which leaves the longest runs.
void append_difference(box whole, const box& part, std::vector<box>& rest) {
  for (std::size_t d = 0; d < whole.dimensions; ++d) {
    if (whole.begin[d] < part.begin[d]) rest.emplace_back(whole).end[d] = part.begin[d];
    if (part.end[d] < whole.end[d]) rest.emplace_back(whole).begin[d] = part.end[d];
    whole.begin[d] = part.begin[d];
    whole.end[d] = part.end[d];
  }
}

std::string to_text(const box& b) {
  std::string text = "[";
  for (std::size_t d = 0; d < b.dimensions; ++d)
    text += fmt::format("{}{}:{}", d > 0 ? ", " : "", b.begin[d], b.end[d]);
  return text + "]";
}

}  // namespace convene::transfer
