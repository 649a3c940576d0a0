#pragma once

// The settings about observing, and what they make.

#include <cstdint>
#include <memory>

#include <convene/config.hpp>

#include "observe/reporter.hpp"

namespace convene::comm {

/// Reads these settings from the environment. Throws `exception` for a bad value.
void read_observing(config& settings);

inline core::logger logger_of(const config& settings) {
  return {settings.log, settings.rank, settings.log_sink};
}

/// Null if none is asked for. Throws `exception` if its file cannot be written.
std::shared_ptr<observe::trace> open_trace(const config& settings);

/// Null if nothing observes operations. Throws `exception` for a bad setting.
std::shared_ptr<observe::reporter> make_reporter(const config& settings, std::uint64_t world,
                                                 std::shared_ptr<observe::trace> tracing);

}  // namespace convene::comm
