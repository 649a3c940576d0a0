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

/// Writes the operations of this process's ranks of one world, in Chrome's trace event format, from
/// a thread of its own. Any thread may use it.
class trace {
 public:
  /// `backlog`: how many events may wait to be written.
  trace(trace_file file, core::logger log, std::size_t backlog = std::size_t{1} << 17);
  trace(const trace&) = delete;
  trace& operator=(const trace&) = delete;

  /// Waits for what is left to be written.
  ~trace();

  /// Gives a rank a row, and returns the row's number.
  int add_rank(std::uint64_t world, std::string_view group, int rank);

  /// Returns false if it leaves the operation out, because the writing is too far behind.
  bool add_start(int row, const operation_record& operation);

  /// For an operation that was not left out.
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
  /// Makes times of day out of steady ones, which is all that ranks on several hosts have in
  /// common.
  const std::chrono::nanoseconds to_wall_;

  std::mutex mutex_;
  std::condition_variable wanted_;
  std::condition_variable written_;
  std::string rows_;
  std::vector<event> events_;
  std::uint64_t left_out_ = 0;
  std::uint64_t flushes_asked_ = 0;
  std::uint64_t flushes_done_ = 0;
  bool closing_ = false;
  bool broken_ = false;

  std::thread writer_;
};

}  // namespace convene::observe
