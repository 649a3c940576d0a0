#pragma once

// Helpers for making errors and wording them.

#include <chrono>
#include <exception>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include <convene/error.hpp>

#include "core/memory.hpp"

namespace convene::core {

/// It is cold, so that a check on an operation's path does not pay for formatting that never runs.
template <class... Args>
[[gnu::cold, gnu::noinline]] error failure(errc code, fmt::format_string<Args...> format,
                                           Args&&... args) {
  return error(code, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void raise(errc code, fmt::format_string<Args...> format, Args&&... args) {
  throw exception(failure(code, format, std::forward<Args>(args)...));
}

/// "`action`: the system's reason", as `limit_exceeded` if a resource ran out.
error system_failure(std::string_view action, std::error_code reason);

/// Throws `system_failure` for `errno`.
[[noreturn]] void raise_errno(std::string_view action);

/// The error that a thrown exception stands for.
error to_error(const std::exception_ptr& thrown) noexcept;

/// In a `catch`: the error of a user's function called `name`. It has one of convene's own codes,
/// since only those can travel to other ranks.
error thrown_by(std::string_view name) noexcept;

/// `cause`, with "`operation`: " before its message if there is the memory for that.
error within(std::string_view operation, const error& cause) noexcept;

/// Undoes `within`, for the error of an operation that the user has not called.
error cause_of(const error& failed);

/// `cause` as every rank reports it, when it arose on `rank`.
error on_rank(int rank, const error& cause);

error cancelled_by(int rank);

/// "rank 3", or "ranks 1, 4-7".
std::string name_ranks(std::span<const int> sorted, std::string_view one = "rank",
                       std::string_view several = "ranks");

/// For instance "250 ms".
std::string name_duration(std::chrono::nanoseconds duration);

}  // namespace convene::core
