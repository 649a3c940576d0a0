#pragma once

// Seeded runs of a few ranks, with bytes delayed and split at random. Each returns how many steps
// it took, and throws `std::logic_error` if the mesh breaks a promise.

#include <cstddef>
#include <cstdint>
#include <optional>

namespace convene::test {

enum class fault {
  none,
  cancellation,
  mismatch,
  death,
  abort,
  early_leave,
  overflow,
  cut,
  eviction
};

struct injection {
  fault kind = fault::none;
  /// The step before which it happens, once; the run is the same until then. Unset, it is random.
  std::optional<std::size_t> step = std::nullopt;
};

/// How often things happened, so that a test can tell that its seeds reach them.
struct coverage {
  long successes = 0;
  long failures = 0;
  long direct_reads = 0;
  long rts_sent = 0;
  long remote_reads = 0;
  long sweeps = 0;
  long scattered_buffers = 0;
  long fast_sends = 0;
  long fast_receives = 0;
  long fast_collectives = 0;
  long fast_paths_left = 0;
  long one_steps_done = 0;
  long one_steps_declined = 0;
  long notices_released = 0;
  long sends_cancelled_late = 0;
  long shrinks_with_a_dead_member = 0;
  long shrinks_continued = 0;
  long shrinks_cancelled_late = 0;
  long agreed_true = 0;
  long agreed_false = 0;
  long agreed_after_a_fault = 0;  ///< True, although the fault had come before the answer.
};

/// Collectives, sends and receives, on a tree of lanes and splits whose keys repeat. With an odd
/// seed, ranks also try the fast path, and some buffers are scattered. With every third seed,
/// lanes hold their `open` and `leave` frames back.
std::size_t simulate_traffic(std::uint64_t seed, injection injected, coverage& seen);

/// The survivors of a death shrink, again and again while more die, cancel, abort or leave.
std::size_t simulate_shrinking(std::uint64_t seed, injection injected, coverage& seen);

/// The ranks agree several times over, and call again after a cancellation. With no `step`, faults
/// of every kind follow the one that is injected.
std::size_t simulate_agreeing(std::uint64_t seed, injection injected, coverage& seen);

enum class outage {
  blip,       ///< One host is silent for about as long as its links take to time out.
  lasting,    ///< Any links, in one direction or both, carry nothing from the start.
  anything,   ///< Links stall, heal and are reset at any moment, while ranks die and cancel.
  evictions,  ///< The same, and ranks also evict each other.
};

struct partition_coverage {
  long groups = 0;
  long without_quorum = 0;
  long left_out = 0;
  long evicted = 0;
};

/// Ranks shrink their group whenever it fails, while links between live ranks end.
void simulate_partition(std::uint64_t seed, outage kind, partition_coverage& seen);

}  // namespace convene::test
