#pragma once

// What every script of this layer uses.

#include <convene/detail/transfer_calls.hpp>

#include "comm/engine.hpp"
#include "core/failure.hpp"

namespace convene::transfer {

using comm::attempt;
using comm::errand;
using detail::op_kind;
using task = errand::task;

/// What handling one tensor costs, for `errand::pace`.
inline constexpr std::size_t effort_per_tensor = 1024;

/// Fails the errand, in words that other ranks can repeat.
[[noreturn]] inline void refuse(const errand& e, const error& cause) {
  throw exception(core::on_rank(e.rank, cause));
}

template <class... Args>
[[noreturn]] void refuse(const errand& e, errc code, fmt::format_string<Args...> format,
                         Args&&... args) {
  refuse(e, core::failure(code, format, std::forward<Args>(args)...));
}

inline error no_such_rank(int rank, int size, std::string_view role) {
  return core::failure(errc::invalid_argument, "the {} is {}, but the ranks are 0 to {}", role,
                       rank, size - 1);
}

inline void require_rank(const errand& e, int rank, std::string_view role) {
  if (rank < 0 || rank >= e.size) refuse(e, no_such_rank(rank, e.size, role));
}

/// An errand that waits in a list. It leaves that with its script.
struct waiter : core::hook<waiter> {
  explicit waiter(errand& e) noexcept : who(e) {}
  errand& who;
};

inline tensor_view bytes_at(const void* data, std::size_t size, device where = {}) noexcept {
  return {const_cast<void*>(data), dtype::uint8, shape(size), where};
}

}  // namespace convene::transfer
