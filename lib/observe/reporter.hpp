#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include <convene/detail/completion.hpp>
#include <convene/observer.hpp>

#include "core/log.hpp"
#include "observe/trace.hpp"

namespace convene::observe {

/// Where a rank's operations are reported.
struct sinks {
  bool empty() const noexcept {
    return !hook && !tracing && recent == 0 && !log.writes(log_level::info);
  }

  std::shared_ptr<observer> hook;
  std::shared_ptr<trace> tracing;
  int row = 0;             ///< This rank's row in the trace.
  std::size_t recent = 0;  ///< How many operations the flight recorder keeps.
  core::logger log;
};

/// Reports the start and end of one rank's operations to its sinks. It is thread-safe. Call it
/// outside the engine's lock, since it runs the user's observer and log.
class reporter : public std::enable_shared_from_this<reporter> {
 public:
  explicit reporter(sinks targets) : sinks_(std::move(targets)) {}

  /// Reports the start, and gives `call` the `trace_span` that `report_end` later passes to `end`.
  void start(detail::completion& call, operation_record operation);
  void end(detail::trace_span& span);

  /// The flight recorder's contents, oldest first.
  std::vector<operation_record> recent() const;

 private:
  void call_hook(void (observer::*event)(const operation_record&),
                 const operation_record& operation) const;

  const sinks sinks_;
  std::atomic<std::uint64_t> serials_{0};
  mutable std::mutex mutex_;  // Guards `recent_`.
  std::deque<operation_record> recent_;
};

}  // namespace convene::observe

/// The record of one observed operation, owned by its `completion`. While the operation is in
/// progress, the lock of its engine, or of its plan's runner, guards the record.
struct convene::detail::trace_span {
  std::shared_ptr<observe::reporter> reporter;
  operation_record operation;
  bool traced = false;  ///< The trace took the start, so it must get the end.
};
