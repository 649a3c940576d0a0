#pragma once

#include <string_view>
#include <vector>

#include "comm/engine.hpp"

namespace convene::comm {

/// What `comm_op::fail` does with an operation that other ranks' backends may have started.
enum class fail_mode {
  graceful,        ///< It is left to finish.
  abort,           ///< It fails, which aborts its group.
  abort_and_wait,  ///< As `abort`, and it has ended on return, even if that takes blocking.
};

/// The base of every operation on a communicator. It is made by `new (engine.pool)`, then started
/// by a function of its own class, and it deletes itself in `end`. Its `call` is the user's
/// arguments. `failure`, and `ctx`, which is set while the protocol runs it, come from
/// `mesh::operation`.
///
/// This class gives an operation its deadline and its cancellation slot, and lists it. Its
/// communicator does not close before it ends, unless its kind is `background`; then it may join
/// `comm.watchers`, to be failed. The engine writes whatever it sends through `protocol`.
class comm_op : public async::operation,
                public mesh::operation,
                public core::hook<in_comm>,
                public core::pooled {
 public:
  /// The protocol has made it runnable. By default it ends once the protocol has finished it.
  virtual void advance();

  /// For a cancellation, a timeout or the like: sets `failure`, unless it is too late, and calls
  /// `end` now or when it can. For an operation that the protocol runs, `fail_in_protocol` does
  /// both.
  virtual void fail(const error& cause, fail_mode mode) = 0;

  /// As `device_backend::try_release_buffers`, after a graceful `fail`.
  virtual backends::buffer_use try_release_buffers() { return backends::buffer_use::none; }

  std::vector<int> waiting_for() override;

  /// What a timeout's message says if the operation is `waiting_for` no rank.
  virtual std::string_view obstacle() const { return {}; }

  /// The engine has failed: deletes the operation, without using the protocol.
  void discard() noexcept;

  comm::engine& engine;
  mesh::protocol& protocol;
  comm_state& comm;
  detail::comm_call& call;
  const int rank;

 protected:
  explicit comm_op(op_start&& start) noexcept;

  detail::op_kind kind() const noexcept { return call.args.kind; }

  /// Completes the call with `failure`, and deletes the operation.
  void end();

  /// It succeeds all the same if the protocol has finished it already, or has never begun it.
  void fail_in_protocol(const error& cause);

  /// The first thing that `end` does. It may still change `failure`, or set the call's result.
  virtual void on_end() {}

  /// Whether another rank may have its result already, so that `discard` must report a success.
  virtual bool has_taken_effect() const noexcept;

  /// Its place among its communicator's collectives, if it has one.
  const std::optional<std::uint64_t> collective_number;

 private:
  void cancel(async::cancel_reason reason) final;
  std::chrono::nanoseconds soft_timeout() const noexcept final;
  std::optional<operation_record> describe() const final;

  error timeout_error();
  void release_gpu_buffers();

  internal_call* const internal_;
};

}  // namespace convene::comm
