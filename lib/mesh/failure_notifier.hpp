#pragma once

#include <utility>

#include "mesh/context.hpp"

namespace convene::mesh {

/// Breaks and aborts contexts, and tells their members of that and of collectives that have failed.
class failure_notifier {
 public:
  explicit failure_notifier(protocol& owner) noexcept : protocol_(owner) {}

  /// Breaks `ctx` and its lanes, on every rank. If `cause` is `aborted`, its message also names any
  /// loss that this rank knows of, since the abort may reach the other ranks first.
  void abort(context& ctx, const error& cause);

  /// Breaks only `ctx`, on every rank, as a mismatch does.
  void fail_context(context& ctx, const error& cause);

  /// Whether any group has been aborted since this was last asked.
  bool take_aborts() noexcept { return std::exchange(aborted_group_, false); }

  // The rest is for the other parts.

  /// As `abort`, with `cause` as it is. `notify`: no `broken` frame of an ancestor covers `ctx`.
  void abort_tree(context& ctx, const error& cause, bool notify = true,
                  context_health::state to = context_health::state::aborted);

  /// Fails the collectives with numbers from `first` up to `end` that have begun here.
  void fail_collectives(context& ctx, std::uint64_t first, std::uint64_t end, const error& cause,
                        bool notify);

  void send_failed(context& ctx, std::uint64_t first, std::uint64_t end, const error& cause);
  void send_broken(const context& ctx);

  bool on(context& ctx, int peer, frames::failed frame, const error& cause);
  bool on(context& ctx, int peer, frames::broken frame, const error& cause);

 private:
  void fail_operations(context& broken);

  protocol& protocol_;
  bool aborted_group_ = false;
};

}  // namespace convene::mesh
