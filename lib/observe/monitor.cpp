#include "observe/monitor.hpp"

#include <algorithm>

#include "core/clock.hpp"
#include "core/failure.hpp"

namespace convene {
namespace observe {

void monitor::start(detail::completion& call, operation_record operation) {
  operation.serial = serials_.fetch_add(1, std::memory_order_relaxed) + 1;
  operation.started = core::clock::now();
  call.observed = new detail::witness{shared_from_this(), std::move(operation)};
  const operation_record& begun = call.observed->operation;
  call.observed->traced = audience_.tracing && audience_.tracing->add_start(audience_.row, begun);
  if (audience_.log.writes(log_level::debug))
    audience_.log(log_level::debug, "[{}] {} starts", begun.serial, begun.name);
  tell_hook(&observer::on_start, begun);
}

void monitor::end(detail::witness& seen) {
  const operation_record& operation = seen.operation;
  if (audience_.recent > 0) {
    const std::lock_guard lock(mutex_);
    if (recent_.size() == audience_.recent) recent_.pop_front();
    recent_.push_back(operation);
  }
  const log_level level = operation.failure ? log_level::info : log_level::debug;
  if (audience_.log.writes(level))
    audience_.log(level, "[{}] {}", operation.serial, to_string(operation));
  if (seen.traced) audience_.tracing->add_end(audience_.row, operation);
  // The process may exit next, without running any destructor.
  if (audience_.tracing && operation.name == "close" && !operation.lane) audience_.tracing->flush();
  tell_hook(&observer::on_end, operation);
}

std::vector<operation_record> monitor::recent() const {
  const std::lock_guard lock(mutex_);
  return {recent_.begin(), recent_.end()};
}

void monitor::tell_hook(void (observer::*event)(const operation_record&),
                        const operation_record& operation) const try {
  if (audience_.hook) (*audience_.hook.*event)(operation);
} catch (...) {
  audience_.log(log_level::error, "{}", core::thrown_by("the observer").message());
}

}  // namespace observe

void detail::report_end(completion& call, std::size_t bytes_yielded) noexcept {
  const std::unique_ptr<witness> seen(std::exchange(call.observed, nullptr));
  operation_record& operation = seen->operation;
  operation.elapsed = core::clock::now() - operation.started;
  operation.bytes = std::max(operation.bytes, bytes_yielded);
  operation.ended = true;
  operation.failure = call.result;
  try {
    seen->monitor->end(*seen);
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
