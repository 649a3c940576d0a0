#pragma once

// Makes allocations fail. A program that uses this links shortage.cpp with `--wrap=aligned_alloc`.

namespace convene::test {

/// After `successes` more allocations on this thread, the next `failures` fail.
struct shortage {
  bool should_fail() noexcept {
    if (failures == 0 || (is_exempt != nullptr && is_exempt() != 0) || successes-- > 0)
      return false;
    --failures;
    return has_struck = true;
  }

  long successes = 0;
  int failures = 0;
  bool has_struck = false;
  int (*is_exempt)() = nullptr;  ///< If set, says whether the present allocation is to be ignored.
};

inline thread_local shortage memory;

}  // namespace convene::test
