#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include <convene/observer.hpp>

#include "core/log.hpp"
#include "observe/trace_file.hpp"

namespace convene::observe {

/// Writes operations to a file in Chrome's trace event format, from a thread of its own. The ranks
/// of one world in this process share a `trace`. It is thread-safe.
class trace {
 public:
  /// While `backlog` events are waiting to be written, new operations are left out.
  trace(trace_file file, core::logger log, std::size_t backlog = std::size_t{1} << 17);
  trace(const trace&) = delete;
  trace& operator=(const trace&) = delete;

  /// Waits until the remaining events have been written.
  ~trace();

  /// Gives a rank a row, and returns the row's number.
  int add_rank(std::uint64_t world, std::string_view group, int rank);

  /// Returns false if the operation is left out, because the writer is too far behind.
  bool add_start(int row, const operation_record& operation);

  /// Call it only if `add_start` has returned true for the operation.
  void add_end(int row, const operation_record& operation);

  /// Waits, for a few seconds at most, until what has been added is in the file.
  void flush();

 private:
  struct event {
    int row;
    operation_record operation;
  };

  void push(std::unique_lock<std::mutex>& lock, int row, const operation_record& operation);
  void write_until_closed();
  void format(std::string& lines, const event& e) const;

  const core::logger log_;
  const std::size_t backlog_;
  trace_file file_;
  /// The offset from the steady clock to the wall clock, the only clock that hosts have in common.
  const std::chrono::nanoseconds to_wall_;

  std::mutex mutex_;                 // Guards the members down to `broken_`.
  std::condition_variable wanted_;   // Wakes the writer.
  std::condition_variable written_;  // Wakes `flush`.
  std::string rows_;                 // The lines that name new rows, not yet written.
  std::vector<event> events_;
  std::uint64_t left_out_ = 0;
  std::uint64_t flushes_asked_ = 0;
  std::uint64_t flushes_done_ = 0;
  bool closing_ = false;
  bool broken_ = false;  // The writer has failed, so events are discarded.

  std::thread writer_;
};

}  // namespace convene::observe
