#pragma once

// Buffers of one repeated integer. Much of the tests' code is not optimised, and
// `std::ranges::fill` and `count` would take most of its time. Sanitizers check `memcpy` and
// `memcmp` all the same.

#include <algorithm>
#include <cstring>
#include <ranges>

namespace convene::test {

template <std::ranges::contiguous_range Range>
void fill_with(Range&& buffer, std::ranges::range_value_t<Range> value) {
  auto* const first = std::ranges::data(buffer);
  const std::size_t size = std::ranges::size(buffer);
  if (size > 0) *first = value;
  for (std::size_t done = 1; done < size; done *= 2)
    std::memcpy(first + done, first, std::min(done, size - done) * sizeof value);
}

template <std::ranges::contiguous_range Range>
bool holds_only(const Range& buffer, std::ranges::range_value_t<Range> value) {
  const auto* const first = std::ranges::data(buffer);
  const std::size_t size = std::ranges::size(buffer);
  return size == 0 ||
         (*first == value && std::memcmp(first, first + 1, (size - 1) * sizeof value) == 0);
}

}  // namespace convene::test
