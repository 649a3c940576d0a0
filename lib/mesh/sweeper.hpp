#pragma once

#include "mesh/context.hpp"

namespace convene::mesh {

/// Applies a failure or a leave to all that a context holds, a slice at a time.
///
/// A context may hold a million operations and a group 100,000 lanes, and ending them all in one
/// call would hold up the loop. So a failure or a leave only changes the context's own state. A
/// *sweep* then visits what the context holds, one thing at a step, and applies to it whatever that
/// state says by then. The call that begins a sweep does the first slice, which is all of it unless
/// there are very many things.
class sweeper {
 public:
  sweeper(protocol& owner, int slice) noexcept : protocol_(owner), slice_(slice) {}
  void clear() noexcept { sweeping_ = behind_ = false; }

  /// Whether a sweep is unfinished. What it has yet to visit behaves as if the failure had yet to
  /// arrive. `sweep` does the next slice.
  bool is_behind() const noexcept { return behind_; }
  void sweep();

  /// Applies such failures to `ctx` now, so that what begins next fails at once. Streams may lag.
  void bring_up_to_date(context& ctx);

  /// Fails `op` now if a sweep is about to.
  void bring_up_to_date(operation& op);

  // The rest is for the other parts.

  /// Begins a sweep of `ctx`'s watches and `failing` collectives. The next two add more to visit.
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
