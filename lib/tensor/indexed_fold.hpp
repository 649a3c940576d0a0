#pragma once

// The kernel for a minimum or a maximum with its index. It is not vectorised: such tensors are
// small, with one element for each row of a batch.

#include <cmath>
#include <cstring>
#include <limits>
#include <span>
#include <type_traits>

#include <convene/dtype.hpp>

#include "tensor/float_mode.hpp"

namespace convene::kernels {

/// Whether `a` wins over `b`. No two different results tie, so the order of a fold cannot matter.
template <bool Greatest, class T>
bool outranks(const indexed<T>& a, const indexed<T>& b) noexcept {
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(a.value)) return !std::isnan(b.value) || a.index < b.index;
    if (a.value == b.value && a.index == b.index) return std::signbit(a.value) != Greatest;
  }
  if (a.value == b.value) return a.index < b.index;
  return Greatest ? a.value > b.value : a.value < b.value;
}

/// A `fold_function`.
template <bool Greatest, class T>
void fold_indexed(std::byte* out, std::span<const std::byte* const> sources, std::size_t count,
                  int /*divisor*/) {
  const default_float_mode mode;
  constexpr std::size_t size = sizeof(indexed<T>);
  for (std::size_t at = 0; at < count * size; at += size) {
    indexed<T> best{};
    std::memcpy(&best, sources.front() + at, size);
    for (const std::byte* source : sources.subspan(1)) {
      indexed<T> next{};
      std::memcpy(&next, source + at, size);
      if (outranks<Greatest>(next, best)) best = next;
    }
    if constexpr (std::is_floating_point_v<T>) {
      if (std::isnan(best.value)) best.value = std::numeric_limits<T>::quiet_NaN();
    }
    std::memcpy(out + at, &best, size);
  }
}

}  // namespace convene::kernels
