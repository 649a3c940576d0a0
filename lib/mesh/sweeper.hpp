#pragma once

#include "mesh/context.hpp"

namespace convene::mesh {

/// Applies a failure or a leave to all that a context holds, a slice at a time. It alone steps
/// through the protocol's `sweep_list`s, and removes from `context::failing`.
///
/// A context may hold a million operations and a group 100,000 lanes, and ending them all in one
/// call would hold up the loop. So a failure or a leave only changes the context's own state. A
/// *sweep* then visits what the context holds, one thing in each step, and applies the context's
/// state at that time. The call that begins a sweep does the first slice, which is usually all.
class sweeper {
 public:
  sweeper(protocol& owner, int slice) noexcept : protocol_(owner), slice_(slice) {}
  void clear() noexcept { sweeping_ = behind_ = false; }

  // For the layers above.

  /// Whether a sweep is unfinished. Whatever it has not visited behaves as if the failure had not
  /// arrived. `sweep` does the next slice.
  bool is_behind() const noexcept { return behind_; }
  void sweep();

  /// Applies unswept failures to `ctx` now, so that new operations fail at once. Streams may lag.
  void bring_up_to_date(context& ctx);

  /// Fails `op` now if an unfinished sweep would fail it.
  void bring_up_to_date(operation& op);

  // For the other parts only.

  /// Begins a sweep of `ctx`'s watches and `failing` collectives. `sweep_operations` also visits
  /// its sends, receives, acceptors and streams, and `sweep_children` its children.
  void begin(context& ctx);
  void sweep_operations(context& ctx);
  void sweep_children(context& ctx);

  /// Finishes the sweep of the context's `failing` collectives, or every sweep, in this call.
  void finish_failing(context& ctx);
  void finish_all();

 private:
  void run(bool with_backlog);
  bool step_backlog();
  bool step(context& ctx);
  void fail_next_collective(context& ctx);
  void check_point_to_point(operation& op);

  protocol& protocol_;
  const int slice_;
  list<context, in_sweep> fresh_;    // Sweeps that the current call has begun, newest first.
  list<context, in_sweep> backlog_;  // Sweeps that earlier calls have left unfinished.
  bool sweeping_ = false;
  bool behind_ = false;
};

}  // namespace convene::mesh
