#pragma once

#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <type_traits>

#include <convene/device.hpp>
#include <convene/dtype.hpp>
#include <convene/duration.hpp>

namespace convene {

/// Refers to a function of the bytes that have moved and the bytes in all. Like a view it borrows,
/// so it is made from a variable, which must outlive the operation.
class progress_hook {
 public:
  progress_hook() noexcept = default;

  template <std::invocable<std::size_t, std::size_t> Function>
    requires std::is_object_v<Function> && (!std::same_as<const Function, const progress_hook>)
  progress_hook(Function& function) noexcept
      : function_(const_cast<std::remove_const_t<Function>*>(std::addressof(function))),
        call_([](void* f, std::size_t done, std::size_t total) {
          (*static_cast<Function*>(f))(done, total);
        }) {}

  explicit operator bool() const noexcept { return call_ != nullptr; }
  void operator()(std::size_t done, std::size_t total) const { call_(function_, done, total); }

 private:
  void* function_ = nullptr;
  void (*call_)(void*, std::size_t, std::size_t) = nullptr;
};

/// The optional arguments of an operation: `{.op = reduce_op::max, .timeout = 2s}`. An operation
/// ignores those that do not apply to it. New members are only ever added at the end.
struct options {
  /// How reductions combine elements.
  reduce_op op = reduce_op::sum;

  /// Sends and receives match in order, per peer and tag. So do bundles, apart from them.
  std::uint32_t tag = 0;

  /// Counted from initiation; one of a second or more may count from up to 50 ms later, if the
  /// executor is not running. Unset, it is `config::timeout`, or none for a send or receive.
  std::optional<saturating_duration> timeout = std::nullopt;

  /// Reduce in rank order, so that the bits do not depend on the size, link or algorithm.
  /// It is `unsupported` on a GPU.
  bool reproducible = false;

  /// For device tensors: the operation touches its buffers only after the work that is queued on
  /// this stream at initiation, and waits for no later work. Null is the legacy default stream.
  cuda_stream stream = nullptr;

  /// If set, the operation comes after this event instead, and initiating it makes no call to CUDA.
  /// Record it first, and leave it alone until the operation completes. A pointer that is not on
  /// the rank's GPU is then found too late to spare the group, which breaks.
  cuda_event after = nullptr;

  /// For whatever moves a bundle. It is called on the communicator's executor, every few MiB and
  /// when the last byte has moved, or just before for a channel's small value, and never after
  /// completion. If it throws, the transfer fails:
  /// with the code of an `exception`, `limit_exceeded` for `bad_alloc`, or else `invalid_argument`.
  progress_hook progress = {};

  /// When the operation times out. Like `timeout`, it takes the place of the default; if both are
  /// set, the earlier wins. One that has passed is a timeout of 0, and `time_point::max()` is
  /// `forever`.
  std::optional<std::chrono::steady_clock::time_point> deadline = std::nullopt;
};

// g++ 12 destroys an aggregate temporary of a co_await expression twice.
static_assert(std::is_trivially_destructible_v<options>);

namespace detail {

/// Replaces the deadline of `opts`, which must be set, with a timeout that counts from `now`.
inline void convert_deadline(options& opts, std::chrono::steady_clock::time_point now) noexcept {
  opts.timeout = limited_by(*opts.deadline, opts.timeout.value_or(forever), now);
  opts.deadline.reset();
}

}  // namespace detail
}  // namespace convene
