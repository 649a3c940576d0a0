#pragma once

// Streams as queues of work, each run by a thread of its own.

#include <deque>
#include <functional>

#include "stand_in/state.hpp"

namespace stand_in {

/// A position in a stream. A mark without a stream counts as reached.
struct mark {
  bool reached() const;
  /// Also returns if the stream's device has a sticky error.
  void wait(lock& held) const;

  std::shared_ptr<stream> on;
  std::uint64_t position = 0;
};

struct work {
  std::function<void(lock&)> run{};
  std::vector<mark> after{};
  bool despite_error = false;  // It does bookkeeping, so a sticky error does not drop it.
};

/// What has been captured from a stream. A replay calls each node with the stream to queue it on.
using graph = std::vector<std::function<void(stream&)>>;

struct stream : std::enable_shared_from_this<stream> {
  stream(device& its_device, bool is_blocking) : owner(its_device), blocking(is_blocking) {}

  mark tail() { return {shared_from_this(), queued}; }
  mark push(work next);
  /// What the next work would wait for: the legacy stream and blocking ones wait for each other.
  std::vector<mark> predecessors();

  device& owner;
  const bool blocking;
  bool destroyed = false;
  bool capturing = false;
  graph captured;
  int launches = 0;  // In progress, and bound for this stream.
  std::uint64_t queued = 0;
  std::uint64_t finished = 0;
  std::deque<work> queue;
  std::condition_variable woken;
};

/// The end of all that is queued on a device now.
std::vector<mark> tails(device& owner);
bool all_reached(const std::vector<mark>& marks);
void wait_for_all(lock& held, const std::vector<mark>& marks);

}  // namespace stand_in
