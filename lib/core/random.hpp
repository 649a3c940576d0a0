#pragma once

#include <sys/random.h>

#include <cstdint>
#include <type_traits>

#include "core/failure.hpp"

namespace convene::core {

/// Returns random bytes from the kernel, which no other process can guess.
template <class T = std::uint64_t>
T random_value() {
  static_assert(std::is_trivial_v<T> && sizeof(T) <= 256, "the kernel gives this much in one call");
  T value{};
  if (getrandom(&value, sizeof value, 0) != sizeof value) raise_errno("cannot get random bytes");
  return value;
}

}  // namespace convene::core
