#pragma once

#include <cstddef>
#include <cstdint>
#include <fstream>
#include <stdexcept>
#include <string>

#include "core/sanitizers.hpp"

#if defined(CONVENE_ADDRESS_SANITIZER) || defined(CONVENE_THREAD_SANITIZER)
#include <sanitizer/allocator_interface.h>
#define CONVENE_SANITIZED
#endif

namespace convene::test {

#ifdef CONVENE_SANITIZED
/// Tests of memory use divide their repetitions by this, since a sanitizer is slow.
inline constexpr std::uint64_t slowdown = 25;

inline std::ptrdiff_t memory_in_use() {
  return static_cast<std::ptrdiff_t>(__sanitizer_get_current_allocated_bytes());
}
#else
inline constexpr std::uint64_t slowdown = 1;

inline std::ptrdiff_t memory_in_use() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "RssAnon:") continue;
  std::ptrdiff_t kibibytes = 0;
  if (!(status >> kibibytes)) throw std::runtime_error("/proc/self/status has no RssAnon");
  return kibibytes << 10;
}
#endif

}  // namespace convene::test
