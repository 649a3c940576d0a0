#pragma once

// Communicators' ids, which every member works out alike without a message.

#include <cstdint>

#include "mesh/context.hpp"

namespace convene::comm {

/// SplitMix64's finaliser. It is one to one.
constexpr std::uint64_t scramble(std::uint64_t x) noexcept {
  x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9U;
  x = (x ^ (x >> 27U)) * 0x94D049BB133111EBU;
  return x ^ (x >> 31U);
}

constexpr std::uint64_t id_of_lane(std::uint64_t parent, std::uint64_t number) noexcept {
  return scramble(scramble(parent + 1) + number);
}

/// Returns the id of a split, a shrink or a plan. A shrink's members have agreed on a number. For
/// the others it comes from rank 0's `open` frame for `formed`, which this rank must have received.
inline std::uint64_t id_of_group(std::uint64_t world, const mesh::context& formed) noexcept {
  return world ^
         scramble(formed.agreed_id.value_or(formed.unique_id_from(formed.ranks->peer_of(0))));
}

}  // namespace convene::comm
