#pragma once

#include <memory>
#include <optional>

#include "comm/op_start.hpp"
#include "core/pool.hpp"
#include "cpu/fast_path.hpp"

namespace convene::comm {

enum class fast_result {
  done,
  needs_frames,  ///< Try again when more frames have arrived, or take the slow path.
  needs_slow_path,
};

/// A composed operation that has not begun, because its fast path returned `needs_frames`. `retry`
/// runs the fast path again, and `take_slow_path` creates the `composed_op`.
class fast_retry : public core::pooled {
 public:
  virtual ~fast_retry() = default;
  virtual fast_result retry() = 0;
  virtual void take_slow_path(op_start&& start) = 0;
};

/// Holds the one call that may wait on the fast path, while the engine has no other work. That call
/// has no `comm_op`, and so no deadline and no target for its cancellation slot. Anything that
/// could need those runs as an entry, and the engine calls `leave` before every entry.
class fast_slot {
 public:
  explicit fast_slot(mesh::protocol& protocol) : direct_(protocol) {}

  bool is_taken() const noexcept { return call_.has_value(); }

  /// Returns true if the call is composed. `poll` then reads the links, rather than peeking in
  /// rings.
  bool reads_links() const noexcept { return retry_ != nullptr; }

  /// Returns true if the call qualifies as a small collective, send or receive. A send has then
  /// been completed, and any other call has been moved from `start` into the slot.
  bool try_take(op_start& start, const mesh::signature& sig);

  /// Takes a composed operation. The engine must be `is_clear`.
  void take(op_start&& start, std::unique_ptr<fast_retry> retry) noexcept {
    call_.emplace(std::move(start));
    retry_ = std::move(retry);
  }

  /// Tries to finish the call. Requires `is_taken`. Returns whether anything progressed.
  bool poll();

  /// Moves the call, if any, to the slow path.
  void leave() {
    if (is_taken()) [[unlikely]]
      take_slow_path();
  }

  /// Returns true if there is a call, and it has not yet waited long enough to need a deadline.
  /// Starts the call's timeout, if that has not started.
  bool may_stay(core::time_point now) noexcept;

  void discard() noexcept {
    call_.reset();
    retry_.reset();
  }

 private:
  bool poll_composed();
  void take_slow_path();
  void complete() noexcept;

  cpu::fast_path direct_;
  std::optional<op_start> call_;
  std::unique_ptr<fast_retry> retry_;
};

}  // namespace convene::comm
