#pragma once

#include <memory>
#include <optional>

#include "comm/op_start.hpp"
#include "core/pool.hpp"
#include "cpu/fast_path.hpp"

namespace convene::comm {

enum class fast_result {
  done,
  needs_frames,  ///< Try again when some have arrived, or take the slow path.
  needs_slow_path,
};

/// A composed operation that has yet to begin, since its fast path returned `needs_frames`.
class fast_retry : public core::pooled {
 public:
  virtual ~fast_retry() = default;
  virtual fast_result retry() = 0;
  virtual void take_slow_path(op_start&& start) = 0;
};

/// Holds the one call that may wait on the fast path, while its engine has no other work. That call
/// has no `comm_op`, and so no deadline and no target for its cancellation slot. Whatever might
/// need those is an entry, which makes it `leave` first.
class fast_slot {
 public:
  explicit fast_slot(mesh::protocol& protocol) : direct_(protocol) {}

  bool is_taken() const noexcept { return call_.has_value(); }

  /// Whether its call is composed. Only then does `poll` read the links, and not just peek in
  /// rings.
  bool reads_links() const noexcept { return retry_ != nullptr; }

  /// Takes a small collective, send or receive if it qualifies, and returns whether it did.
  bool try_take(op_start& start, const mesh::signature& sig);

  /// Takes a composed operation. The engine must be `is_clear`.
  void take(op_start&& start, std::unique_ptr<fast_retry> retry) noexcept {
    call_.emplace(std::move(start));
    retry_ = std::move(retry);
  }

  /// Requires that it is taken. Returns whether anything progressed.
  bool poll();

  /// Moves the call, if any, to the slow path.
  void leave() {
    if (is_taken()) [[unlikely]]
      take_slow_path();
  }

  /// Whether it has a call that is too young to need its deadline. It starts that call's clock.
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
