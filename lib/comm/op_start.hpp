#pragma once

#include <memory>

#include <convene/communicator.hpp>

#include "async/operation.hpp"

namespace convene::comm {

class comm_op;
class comm_state;
class engine;

/// A call that one part of the engine makes and awaits, with no handler. Only a split has a result.
class internal_call : public detail::yielding<detail::comm_call, communicator> {
 public:
  /// Under the lock, once its operation has been destroyed.
  virtual void on_end(const error& failure) = 0;

  comm_op* running = nullptr;  ///< Its operation, until that ends.

 protected:
  explicit internal_call(detail::op_args&& arguments) noexcept : yielding(std::move(arguments)) {}
  ~internal_call() = default;

 private:
  void complete() final {}
  void destroy() noexcept final {}
};

/// A call that is about to begin, under the lock. Either make a `comm_op` of it, or end it here.
struct op_start {
  /// Ends the call. An error's message gets the operation's name, if it goes to a user.
  void complete(const error& failure) const;

  /// Ends the call for a bad argument or the like. A collective still takes its sequence number, so
  /// that the other ranks fail it too.
  void reject(const error& cause) const;

  /// Whether it is a step of a user's own Asio operation whose `pending` has been dropped, so that
  /// its buffers may be gone.
  bool was_dropped() const noexcept { return cancellation && detail::was_dropped(call); }

  /// Reads the clock, if the call has a timeout of its own. The default one need not be exact.
  void start_own_timeout() noexcept {
    if (began == core::never && call.args.opts.timeout.value_or(forever) != forever)
      began = core::clock::now();
  }

  comm::engine& engine;
  comm_state& comm;
  detail::comm_call& call;
  std::shared_ptr<detail::cancel_state> cancellation = nullptr;
  internal_call* internal = nullptr;     ///< `call`, if that is one. Otherwise it is registered.
  core::time_point began = core::never;  ///< `never` if the clock has not been read.
};

}  // namespace convene::comm
