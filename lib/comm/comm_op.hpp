#pragma once

#include <string_view>
#include <vector>

#include "comm/engine.hpp"

namespace convene::comm {

/// What `comm_op::fail` does with a committed operation: one that other ranks' backends may have
/// started. Most other operations end at once in every mode.
enum class fail_mode {
  graceful,        ///< It is left to finish. This is for a cancellation.
  abort,           ///< It fails, which aborts its group. This is for a timeout.
  abort_and_wait,  ///< As `abort`, but it has ended when `fail` returns, which may have to block.
};

/// The base of every operation on a communicator. `shrink_op.hpp` is a short example.
///
/// An operation is made by `new (engine.pool)`, and begun by a function of its own class, usually
/// `start`. It finishes by calling `end`, which deletes it and completes its `call`. A derived
/// class must override `fail`, and often overrides `advance` and `on_end`.
///
/// Every function runs under the engine's lock, so it must call no users' code but a backend, and
/// may block only for buffers that are about to be destroyed. It may use `call`, `comm`,
/// `protocol`, the parts that `engine` lists for operations, and two members of `mesh::operation`:
/// `failure`, which is the outcome, and `ctx`, which is non-null from when the protocol begins the
/// operation until it finishes or fails it.
///
/// This class keeps the deadline, is the cancellation slot's target and lists the operation. The
/// engine writes the frames that it queues. `comm` stays open until the operation ends, unless its
/// kind is `background`. Such an operation may join `comm.watchers`; closing `comm` then calls its
/// `fail`, which must end it at once.
class comm_op : public async::operation,
                public mesh::operation,
                public core::hook<in_comm>,
                public core::pooled {
 public:
  /// Called from the engine's poll when the operation is runnable: one of its requests is done, the
  /// protocol has failed it, or `make_runnable` was called. The default ends it if `ctx` is null.
  virtual void advance();

  /// Called, perhaps more than once, for a cancellation, a timeout or the like. It must set
  /// `failure`, unless it is too late to fail, and call `end` now or as soon as it can. If the
  /// protocol runs the operation, `fail_in_protocol` does both.
  virtual void fail(const error& cause, fail_mode mode) = 0;

  /// Returns what still uses the buffers on the GPU: see `device_backend::try_release_buffers`.
  /// Called repeatedly after a graceful `fail`, while the operation's `pending` is being dropped.
  virtual backends::buffer_use try_release_buffers() { return backends::buffer_use::none; }

  std::vector<int> waiting_for() override;

  /// Returns the reason that a timeout's message gives if `waiting_for` returns no rank.
  virtual std::string_view obstacle() const { return {}; }

  /// Called when the engine has failed. Deletes the operation, without `on_end` or the protocol.
  void discard() noexcept;

  comm::engine& engine;
  mesh::protocol& protocol;
  comm_state& comm;
  detail::comm_call& call;  ///< Its arguments, and the place for its result.
  const int rank;           ///< This rank's number in `comm`.

 protected:
  explicit comm_op(op_start&& start) noexcept;

  detail::op_kind kind() const noexcept { return call.args.kind; }

  /// Calls `on_end`, deletes the operation, and completes the call with `failure`, which is empty
  /// for a success. `comm` may also be gone on return.
  void end();

  /// Fails the operation on every rank, and calls `end`. If `ctx` is null, or a send has gone too
  /// far to be withheld, it ignores `cause`, and the operation may succeed.
  void fail_in_protocol(const error& cause);

  /// Called at the start of `end`. It may still change `failure`, or set the call's result.
  virtual void on_end() {}

  /// Returns true if another rank may already have the result, so that `discard` must report
  /// success. The default is true only for a send or a receive that the protocol has completed.
  virtual bool has_taken_effect() const noexcept;

  /// Whether a collective has sent its first frames, and so may ask which ranks have not.
  virtual bool is_running() const noexcept { return false; }

  /// Its sequence number among the collectives of `comm`, if it takes one.
  const std::optional<std::uint64_t> collective_number;

 private:
  void cancel(async::cancel_reason reason) final;
  // The constructor may call this one already, so no derived class could override it.
  std::chrono::nanoseconds soft_timeout() const noexcept final;
  void on_soft_timeout() final;
  std::optional<operation_record> describe() const final;

  error timeout_error();
  void release_gpu_buffers();

  internal_call* const internal_;  // `call`, if that is an `internal_call`.
  int query_round_ = 0;            // The last round of status queries that has been due.
};

}  // namespace convene::comm
