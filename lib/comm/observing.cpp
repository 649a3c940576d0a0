#include "comm/observing.hpp"

#include "core/environment.hpp"
#include "core/failure.hpp"
#include "core/fork.hpp"

namespace convene::comm {
namespace {

// The values to use when a variable only says "on", and gives no size or path.
constexpr std::size_t usual_flight_recorder = 1000;
constexpr const char* usual_trace_path = "convene-trace.json";

}  // namespace

void read_observing(config& settings) {
  constexpr const char* recorder = "CONVENE_FLIGHT_RECORDER";
  if (const auto on = core::read_if_switch(recorder)) {
    settings.flight_recorder = *on ? usual_flight_recorder : 0;
  } else if (const auto count = core::read_number(recorder, 0, config::max_flight_recorder)) {
    settings.flight_recorder = static_cast<std::size_t>(*count);
  }
  constexpr const char* trace = "CONVENE_TRACE";
  if (const auto on = core::read_if_switch(trace)) {
    settings.trace_path = *on ? usual_trace_path : "";
  } else if (const auto path = core::read_text(trace)) {
    // No shell has expanded `~` in a value from quotes, a unit file or a container's settings.
    const auto home = path->starts_with("~/") ? core::read_text("HOME") : std::nullopt;
    settings.trace_path = home ? *home + path->substr(1) : *path;
  }
}

std::shared_ptr<observe::trace> open_trace(const config& settings) {
  if (settings.trace_path.empty()) return nullptr;
  // A restart keeps the file, since the attempt that failed is the one to look at.
  observe::trace_file file(settings.trace_path, settings.attempt > 0);
  return core::make_fork_safe<observe::trace>(std::move(file), logger_of(settings));
}

std::shared_ptr<observe::reporter> make_reporter(const config& settings, std::uint64_t world,
                                                 std::shared_ptr<observe::trace> tracing) {
  if (settings.flight_recorder > config::max_flight_recorder) {
    core::raise(errc::limit_exceeded, "flight_recorder is {}, but may be at most {}",
                settings.flight_recorder, config::max_flight_recorder);
  }
  const int row = tracing ? tracing->add_rank(world, settings.name, settings.rank) : 0;
  observe::sinks sinks{.hook = settings.observer,
                       .tracing = std::move(tracing),
                       .row = row,
                       .recent = settings.flight_recorder,
                       .log = logger_of(settings)};
  return sinks.empty() ? nullptr : std::make_shared<observe::reporter>(std::move(sinks));
}

}  // namespace convene::comm
