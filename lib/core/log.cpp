#include "core/log.hpp"

#include <cstdio>

#include "core/text.hpp"

namespace convene::core {

void logger::write(log_level level, std::string_view message) const {
  if (sink_) {
    try {
      return (*sink_)(level, rank_, one_line(message));
    } catch (...) {  // NOLINT(bugprone-empty-catch): standard error takes the message instead
    }
  }
  const char* severity = level == log_level::error     ? "error: "
                         : level == log_level::warning ? "warning: "
                                                       : "";
  const std::string line =
      fmt::format("convene: rank {}: {}{}\n", rank_, severity, one_line(message));
  static_cast<void>(std::fputs(line.c_str(), stderr));
}

}  // namespace convene::core
