#pragma once

#include <cstdint>

namespace convene::test {

enum class fault { none, cancellation, mismatch, death };

/// How often things happened, so that a test can tell that its seeds reach them.
struct coverage {
  long successes = 0;
  long failures = 0;
  long landings = 0;
  long offers = 0;
  long sends_past_recall = 0;
};

/// Runs a random programme of collectives, sends and receives on a few lanes of a few nodes, with
/// bytes delayed and cut up at random. Throws `std::logic_error` if the mesh breaks a promise.
void simulate(std::uint64_t seed, fault injected, coverage& seen);

}  // namespace convene::test
