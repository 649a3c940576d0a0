#pragma once

namespace convene::core {

/// Prefetches a cache line in the exclusive state, so that a later write need not wait for it.
inline void prefetch_to_write(const void* address) noexcept {
#ifdef __x86_64__
  // The builtin would only fetch it for reading, unless the whole build had -mprfchw.
  asm volatile("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace convene::core
