#include "observe/reporter.hpp"

#include <algorithm>

#include "core/clock.hpp"
#include "core/failure.hpp"

namespace convene {
namespace observe {

void reporter::start(detail::completion& call, operation_record operation) {
  operation.serial = serials_.fetch_add(1, std::memory_order_relaxed) + 1;
  operation.started = core::clock::now();
  call.observed = new detail::trace_span{shared_from_this(), std::move(operation)};
  const operation_record& begun = call.observed->operation;
  call.observed->traced = sinks_.tracing && sinks_.tracing->add_start(sinks_.row, begun);
  if (sinks_.log.writes(log_level::debug))
    sinks_.log(log_level::debug, "[{}] {} starts", begun.serial, begun.name);
  call_hook(&observer::on_start, begun);
}

void reporter::end(detail::trace_span& span) {
  const operation_record& operation = span.operation;
  if (sinks_.recent > 0) {
    const std::lock_guard lock(mutex_);
    if (recent_.size() == sinks_.recent) recent_.pop_front();
    recent_.push_back(operation);
  }
  const log_level level = operation.failure ? log_level::info : log_level::debug;
  if (sinks_.log.writes(level))
    sinks_.log(level, "[{}] {}", operation.serial, to_string(operation));
  if (span.traced) sinks_.tracing->add_end(sinks_.row, operation);
  // After a `close` the process may exit without running any destructor, so flush the trace.
  if (sinks_.tracing && operation.name == "close" && !operation.lane) sinks_.tracing->flush();
  call_hook(&observer::on_end, operation);
}

std::vector<operation_record> reporter::recent() const {
  const std::lock_guard lock(mutex_);
  return {recent_.begin(), recent_.end()};
}

void reporter::call_hook(void (observer::*event)(const operation_record&),
                         const operation_record& operation) const try {
  if (sinks_.hook) (*sinks_.hook.*event)(operation);
} catch (...) {
  sinks_.log(log_level::error, "{}", core::thrown_by("the observer").message());
}

}  // namespace observe

void detail::report_end(completion& call, std::size_t bytes_yielded) noexcept {
  const std::unique_ptr<trace_span> span(std::exchange(call.observed, nullptr));
  operation_record& operation = span->operation;
  operation.elapsed = core::clock::now() - operation.started;
  operation.bytes = std::max(operation.bytes, bytes_yielded);
  operation.ended = true;
  operation.failure = call.result;
  try {
    span->reporter->end(*span);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the handler matters more
  }
}

void detail::report_destruction(completion& call) noexcept {
  if (!call.result) {
    core::retry_allocation([&] {
      call.result = core::failure(errc::closed, "{}: its executor's context has been destroyed",
                                  call.observed->operation.name);
    });
  }
  report_end(call, 0);
}

}  // namespace convene
