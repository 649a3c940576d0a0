#pragma once

#include <chrono>
#include <vector>

#include <convene/barrier_backend.hpp>

namespace convene::backends {

/// The delay and the error to inject into one rank's part of an operation.
struct fault {
  std::chrono::nanoseconds delay{};
  error failure;
};

/// The faults that a test has asked for. Not thread-safe.
class fault_plan {
 public:
  void add(const barrier_backend::selection& which, fault what);

  /// Counts `op` against every selection, and returns the sum of the faults of those that match.
  fault take(const backend::operation& op);

 private:
  struct rule {
    barrier_backend::selection which;
    fault what;
  };

  std::vector<rule> rules_;
};

}  // namespace convene::backends
