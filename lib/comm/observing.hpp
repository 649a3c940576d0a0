#pragma once

// Reads the settings for the flight recorder and the trace, and makes an engine's reporter.

#include <cstdint>
#include <memory>

#include <convene/config.hpp>

#include "observe/reporter.hpp"

namespace convene::comm {

/// Reads `CONVENE_FLIGHT_RECORDER` and `CONVENE_TRACE`. Throws `exception` for a bad value.
void read_observing(config& settings);

inline core::logger logger_of(const config& settings) {
  return {settings.log, settings.rank, settings.log_sink};
}

/// Returns null if `trace_path` is empty. Throws `exception` if the file cannot be written.
std::shared_ptr<observe::trace> open_trace(const config& settings);

/// Null if nothing observes operations. Throws `exception` for a bad setting.
std::shared_ptr<observe::reporter> make_reporter(const config& settings, std::uint64_t world,
                                                 std::shared_ptr<observe::trace> tracing);

}  // namespace convene::comm
