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

/// A call that waits on the fast path. It has no `comm_op`, and so no deadline and no target for
/// its cancellation slot: anything that might need those is an entry, which gives it a `comm_op`
/// first.
class fast_op : public core::pooled {
 public:
  fast_op(const fast_op&) = delete;
  fast_op& operator=(const fast_op&) = delete;
  virtual ~fast_op() = default;

  /// Returns nothing if nothing has arrived.
  virtual std::optional<fast_result> poll() = 0;

  /// Makes a `comm_op` of `start`.
  virtual void take_slow_path() = 0;

  op_start start;
  const bool reads_links;  ///< If not, its `poll` only peeks into some rings.

 protected:
  fast_op(op_start&& given, bool reads) noexcept : start(std::move(given)), reads_links(reads) {}
};

/// The place of the one `fast_op` that an engine may have, while it has no other work.
class fast_slot {
 public:
  explicit fast_slot(mesh::protocol& protocol) : direct(protocol) {}

  bool is_taken() const noexcept { return op_ != nullptr; }
  void take(fast_op& op) noexcept { op_.reset(&op); }

  // These two require that it is taken. `poll` returns whether anything progressed.
  bool reads_links() const noexcept { return op_->reads_links; }
  bool poll() {
    const std::optional<fast_result> result = op_->poll();
    if (result == fast_result::needs_slow_path) leave();
    if (result == fast_result::done) std::exchange(op_, nullptr)->start.complete({});
    return result.has_value();
  }

  /// Moves the operation, if any, to the slow path.
  void leave() {
    if (op_ != nullptr) [[unlikely]]
      std::exchange(op_, nullptr)->take_slow_path();
  }

  /// Whether it has an operation that is too young to need its deadline. It dates that operation.
  bool may_stay(core::time_point now) noexcept {
    if (op_ == nullptr) return false;
    op_->start.began = std::min(op_->start.began, now);
    return now - op_->start.began < std::chrono::milliseconds(1);
  }

  void discard() noexcept { op_.reset(); }

  cpu::fast_path direct;  ///< The work of a small collective, send or receive.

 private:
  std::unique_ptr<fast_op> op_;
};

}  // namespace convene::comm
