#pragma once

#include <memory>
#include <new>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include <convene/settings.hpp>

namespace convene::core {

/// Writes one rank's log messages, one line each, to the user's sink or else to standard error.
class logger {
 public:
  logger() = default;
  logger(log_level threshold, int rank, const log_sink& sink = {})
      : threshold_(threshold),
        rank_(rank),
        sink_(sink ? std::make_shared<const log_sink>(sink) : nullptr) {}

  bool writes(log_level level) const noexcept { return level <= threshold_; }

  template <class... Args>
  void operator()(log_level level, fmt::format_string<Args...> format, Args&&... args) const try {
    if (writes(level)) write(level, fmt::format(format, std::forward<Args>(args)...));
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it is only a message
  }

 private:
  void write(log_level level, std::string_view message) const;

  log_level threshold_ = log_level::off;
  int rank_ = 0;
  std::shared_ptr<const log_sink> sink_;
};

}  // namespace convene::core
