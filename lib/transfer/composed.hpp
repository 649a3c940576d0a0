#pragma once

// What every composed operation of this layer uses.

#include <convene/detail/transfer_calls.hpp>

#include "comm/start_composed.hpp"
#include "core/failure.hpp"

namespace convene::transfer {

using comm::composed_op;
using comm::fast_result;
using detail::op_kind;
using task = composed_op::task;

/// This layer's values of `comm::stream_topic::service`, which travel between ranks. A channel is
/// "up" if its writer is the lower rank, so that opposite channels with one id are never paired.
enum service : std::uint8_t {
  bundle_service,
  object_service,
  channel_up_service,
  channel_down_service,
  keyed_service,
};

/// What handling one tensor costs, for `composed_op::yield_if_due`.
inline constexpr std::size_t cost_per_tensor = 1024;

/// Fails `op` with an error that names this rank, so that other ranks can report it too.
[[noreturn]] inline void fail(const composed_op& op, const error& cause) {
  throw exception(core::on_rank(op.rank, cause));
}

template <class... Args>
[[noreturn]] void fail(const composed_op& op, errc code, fmt::format_string<Args...> format,
                       Args&&... args) {
  fail(op, core::failure(code, format, std::forward<Args>(args)...));
}

inline error no_such_rank(int rank, int size, std::string_view role) {
  return core::failure(errc::invalid_argument, "the {} is {}, but the ranks are 0 to {}", role,
                       rank, size - 1);
}

inline void require_rank(const composed_op& op, int rank, std::string_view role) {
  if (rank < 0 || rank >= op.size) fail(op, no_such_rank(rank, op.size, role));
}

/// Throws `exception` unless `kind` is one of `Handled`. Call it in the default branch of a
/// dispatch, so that a new kind fails instead of running as another.
template <op_kind... Handled>
void require_kind(op_kind kind) {
  if (((kind != Handled) && ...))
    core::raise(errc::unsupported, "{} is not implemented", to_string(kind));
}

/// A composed operation's entry in a wait queue. It unlinks itself when the body is destroyed.
struct waiter : core::hook<waiter> {
  explicit waiter(composed_op& op) noexcept : who(op) {}
  composed_op& who;
};

/// Gives the one buffer of a send, a receive or a broadcast a layout that outlives the
/// sub-operation. The buffer begins `skipped` bytes into the view.
inline void borrow_layout(detail::op_args& args, const detail::strided_layout* layout,
                          std::size_t skipped = 0) {
  if (layout == nullptr) return;
  detail::buffer_layouts& layouts = args.extras.edit().layouts;
  (args.kind == op_kind::send ? layouts.in : layouts.out) = layout;
  layouts.skipped = skipped;
}

inline tensor_view bytes_at(const void* data, std::size_t size, device where = {}) noexcept {
  return {const_cast<void*>(data), dtype::uint8, shape(size), where};
}

}  // namespace convene::transfer
