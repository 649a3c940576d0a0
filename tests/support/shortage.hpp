#pragma once

// Makes allocations fail. A program that uses this links shortage.cpp with `--wrap=aligned_alloc`.

namespace convene::test {

/// After `successes` more allocations on this thread, the next `failures` fail.
struct shortage {
  bool should_fail() noexcept {
    if (failures == 0 || successes-- > 0) return false;
    --failures;
    return has_struck = true;
  }

  long successes = 0;
  int failures = 0;
  bool has_struck = false;
};

inline thread_local shortage memory;

}  // namespace convene::test
