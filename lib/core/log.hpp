#pragma once

#include <cstdio>
#include <string>
#include <utility>

#include <fmt/core.h>

#include <convene/settings.hpp>

namespace convene::core {

/// Writes one rank's messages to standard error, a line at a time.
class logger {
 public:
  logger() = default;
  logger(log_level threshold, int rank) noexcept : threshold_(threshold), rank_(rank) {}

  template <class... Args>
  void operator()(log_level level, fmt::format_string<Args...> format, Args&&... args) const {
    if (level > threshold_) return;
    const std::string line = fmt::format("convene: rank {}: {}{}\n", rank_,
                                         level == log_level::warning ? "warning: " : "",
                                         fmt::format(format, std::forward<Args>(args)...));
    static_cast<void>(std::fputs(line.c_str(), stderr));
  }

 private:
  log_level threshold_ = log_level::off;
  int rank_ = 0;
};

}  // namespace convene::core
