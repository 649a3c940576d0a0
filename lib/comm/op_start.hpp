#pragma once

#include <memory>

#include <convene/communicator.hpp>

#include "async/operation.hpp"

namespace convene::comm {

class comm_op;
class comm_state;
class engine;

/// A call that the engine makes for itself: a sub-operation or a step of a `backend_setup`. It has
/// no handler, and is not in the `call_registry`. Only a split sets its `communicator` result.
class internal_call : public detail::yielding<detail::comm_call, communicator> {
 public:
  /// Called under the lock when the call ends, after its operation has been destroyed.
  virtual void on_end(const error& failure) = 0;

  comm_op* running = nullptr;  ///< Its operation, until that ends.

 protected:
  explicit internal_call(detail::op_args&& arguments) noexcept : yielding(std::move(arguments)) {}
  ~internal_call() = default;

 private:
  void complete() final {}
  void destroy() noexcept final {}
};

/// A call that is about to begin, under the lock. Whoever receives it must make a `comm_op` from
/// it, put it in the `fast_slot`, or end it with `complete` or `reject`.
struct op_start {
  /// Ends the call, with success if `failure` is empty. A user's error gets the operation's name.
  void complete(const error& failure) const;

  /// Ends the call for a bad argument or the like. A collective still takes its sequence number, so
  /// that the other ranks fail it too.
  void reject(const error& cause) const;

  /// Returns true if the call is a step of a user's own Asio operation whose `pending` has been
  /// dropped. The call's buffers may then be gone.
  bool was_dropped() const noexcept { return cancellation && detail::was_dropped(call); }

  /// Sets `began` if the call has a timeout of its own. To save a read of the clock, the default
  /// timeout starts at the next time slice, and a long one then or within 50 ms.
  void start_own_timeout() noexcept {
    const std::chrono::nanoseconds timeout = call.args.opts.timeout.value_or(forever);
    if (began != core::never || timeout == forever) return;
    began = timeout >= std::chrono::seconds(1) ? core::shortly_after_now() : core::clock::now();
  }

  comm::engine& engine;
  comm_state& comm;
  detail::comm_call& call;
  std::shared_ptr<detail::cancel_state> cancellation = nullptr;
  internal_call* internal = nullptr;     ///< Null for a call in the `call_registry`; else `call`.
  core::time_point began = core::never;  ///< `never` if the clock has not been read.
};

}  // namespace convene::comm
