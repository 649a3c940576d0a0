#pragma once

// What a rank can tell about its operations. `config` switches the parts on, and `communicator`
// gives the counters and the lists.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <convene/error.hpp>

namespace convene {

/// One rank's account of an operation. New members are only ever added at the end.
struct operation_record {
  /// As it is called, such as "all_reduce" or "execute". The text is never freed.
  std::string_view name;

  /// Counts a rank's operations in one world, from 1. It is 0 if nothing is observing them.
  std::uint64_t serial = 0;

  std::uint64_t communicator = 0;     ///< Its `id()`.
  std::optional<std::uint64_t> lane;  ///< What that was opened with, if it is a lane.

  /// A collective's place in its communicator's order, from 0. With `communicator` it names the
  /// collective on every rank. `observer::on_start` comes before it has one.
  std::optional<std::uint64_t> sequence;

  int world_rank = 0;
  int rank = 0;  ///< In the communicator, as are all ranks below.
  int size = 0;
  std::optional<int> peer;  ///< The root, or the rank at the other end.
  std::uint32_t tag = 0;

  /// The larger of the input and the output. What it yields counts from its end.
  std::size_t bytes = 0;

  std::chrono::steady_clock::time_point started;
  std::chrono::nanoseconds elapsed{};  ///< Until its handler was due to be called, or until now.

  bool ended = false;
  error failure;

  /// Only from `pending_operations`: the ranks that a timeout would name now.
  std::vector<int> waiting_for;
};

/// One rank's totals, over all communicators of a world. Only `pending()` and what is held
/// ever decrease. New members are only ever added at the end.
struct counters {
  std::uint64_t pending() const noexcept { return started - succeeded - failed; }

  // Operations.
  std::uint64_t started = 0;
  std::uint64_t succeeded = 0;
  std::uint64_t failed = 0;
  std::uint64_t cancelled = 0;  ///< Those of `failed` that some rank cancelled,
  std::uint64_t timed_out = 0;  ///< and those that timed out on some rank.

  // What operations hand to the links and take from them, without headers, and not what goes
  // through NCCL or a backend. A message counts as sent once its sending begins.
  std::uint64_t messages_sent = 0;
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;

  /// The library's own messages: for lanes, failures, flow control and the like.
  std::uint64_t control_messages_sent = 0;

  // What this rank holds because another is ahead of it: sends that have no receive, cancellations,
  // and lanes that not every rank has opened. An entry is about 256 bytes.
  std::uint64_t held_entries = 0;  ///< For all ranks together.
  std::uint64_t most_held = 0;     ///< For the one rank that has most.
  /// That rank of the world, or -1. It is this rank itself for lanes that it has dropped.
  int most_held_for = -1;
  /// A `most_held` above this breaks a communicator. A warning is logged at half of it.
  std::uint64_t held_limit = 0;
};

/// Set as `config::observer`, it sees each operation of that world start and end: those of its
/// communicators, transfers and plans, and those that a plan itself starts.
///
/// It is called from any thread, perhaps from several at once, and should be quick. The record is
/// valid during the call. An exception is logged, and changes nothing. Do not call convene while
/// holding a lock that the observer takes.
class observer {
 public:
  virtual ~observer() = default;

  /// Inside the initiating call. It must not use a `plan`, or call `pending_operations`.
  virtual void on_start(const operation_record& /*operation*/) {}

  /// Once for each `on_start`, just before the handler is called. If the handler is destroyed
  /// with its `io_context` instead, the record has a failure: `closed`, unless it had another.
  virtual void on_end(const operation_record& /*operation*/) {}
};

/// One line, such as `all_reduce #3 of 8 bytes on lane 7: pending for 2 s, waiting for rank 1`.
std::string to_string(const operation_record& operation);

/// Valid JSON, whatever an error's text holds. Ids are strings, since a double would round them.
std::string to_json(const operation_record& operation);
std::string to_json(std::span<const operation_record> operations);
std::string to_json(const counters& totals);

}  // namespace convene
