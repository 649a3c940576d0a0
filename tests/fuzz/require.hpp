#pragma once

#include <cstdio>
#include <cstdlib>
#include <source_location>

namespace convene::test {

/// Aborts unless `condition` holds, which makes libFuzzer keep the input.
inline void require(bool condition, std::source_location where = std::source_location::current()) {
  if (condition) return;
  std::fprintf(stderr, "%s:%u: a requirement does not hold\n", where.file_name(), where.line());
  std::abort();
}

}  // namespace convene::test
