#pragma once

#include <string_view>
#include <vector>

#include "comm/engine.hpp"

namespace convene::comm {

/// How hard `comm_op::fail` presses an operation that a backend has committed to.
enum class fail_mode {
  graceful,        ///< It is left to finish.
  abort,           ///< It fails, which aborts its group.
  abort_and_wait,  ///< As `abort`, and it has ended on return, even if that takes blocking.
};

/// The base of every operation on a communicator. It is made by `new (engine.pool)`, then started
/// by a function of its own class, and it deletes itself in `end`.
///
/// A kind of operation derives from this in a file of its own. It overrides `advance` to make
/// progress and `on_end` to clean up. This class gives it a deadline and a cancellation slot, lists
/// it, and keeps its communicator from closing under it. It may send anything through `protocol`,
/// since the engine writes the links after every entry and every poll.
class comm_op : public async::operation,
                public mesh::operation,
                public core::hook<in_comm>,
                public core::pooled {
 public:
  /// The protocol has made it runnable. By default it ends once the protocol has finished it.
  virtual void advance();

  /// Fails the operation, unless it has just succeeded. It may have been deleted on return.
  virtual void fail(const error& cause, fail_mode mode);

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
  detail::operation& call;
  const int rank;

 protected:
  explicit comm_op(op_start&& start) noexcept;

  detail::op_kind kind() const noexcept { return call.args.kind; }

  /// Completes the call with `failure`, and deletes the operation.
  void end();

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
