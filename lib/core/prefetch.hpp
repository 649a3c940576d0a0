#pragma once

namespace convene::core {

/// Starts to take a cache line from whichever core has it, ready to be written.
inline void prefetch_to_write(const void* address) noexcept {
#ifdef __x86_64__
  // The builtin would only fetch it for reading, unless the whole build had -mprfchw.
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace convene::core
