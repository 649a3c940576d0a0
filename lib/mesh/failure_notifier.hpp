#pragma once

#include <utility>

#include "mesh/context.hpp"

namespace convene::mesh {

/// Breaks and aborts contexts, and sends and handles the `broken` and `failed` frames. It alone
/// writes `context::reported_loss` and `children_notify`, and adds to `prefailed` and `failing`.
class failure_notifier {
 public:
  explicit failure_notifier(protocol& owner) noexcept : protocol_(owner) {}

  // For the layers above.

  /// Breaks `ctx` and its lanes on every rank. If `cause` is `errc::aborted`, any known loss is
  /// added to its message, since the abort may reach the other ranks before the loss does.
  void abort(context& ctx, const error& cause);

  /// Breaks only `ctx`, on every rank, as a mismatch does.
  void fail_context(context& ctx, const error& cause);

  /// Returns whether any group has been aborted since the previous call.
  bool take_aborts() noexcept { return std::exchange(aborted_group_, false); }

  // For the other parts only.

  /// As `abort`, but leaves `cause` unchanged and does not call `context_table::collect`. Pass
  /// `notify` as false if an ancestor's `broken` frame already covers `ctx`.
  void abort_tree(context& ctx, const error& cause, bool notify = true,
                  context_health::state to = context_health::state::aborted);

  /// Begins a sweep that fails the live collectives in [`first`, `end`), and discards the range's
  /// unexpected frames. With `notify`, the sweep sends `failed` frames for those collectives.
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
