#pragma once

#include <chrono>
#include <coroutine>
#include <functional>
#include <list>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "comm/comm_op.hpp"
#include "comm/identity.hpp"
#include "comm/op_stream.hpp"
#include "core/task.hpp"

namespace convene::comm {

/// One of several buffers that a sub-operation on a GPU moves in one launch.
using piece = backends::preparation::piece;

/// How a sub-operation differs from a user's operation, apart from not being validated.
struct sub_op_options {
  bool via_mesh = false;      ///< Send the data through the mesh, even if there is a backend.
  bool prologue = false;      ///< Run the collective on the communicator, not on the private lane.
  bool on_lane = false;       ///< Run the send or receive on the private lane, not on the stream.
  bool bypass_cache = false;  ///< The output is part of a whole that is too large to cache.
  std::uint64_t key = 0;      ///< For a prologue that is a barrier: all ranks must give the same.
  /// Run the barrier on this group instead, once the setup of its GPUs has ended.
  comm_state* awaiting_setup_of = nullptr;
  std::shared_ptr<const backends::preparation> prepared = nullptr;  ///< Set for data on a GPU.
};

/// Owns objects that must be destroyed outside the engine's lock. It is queued as a handler.
class disposal final : public detail::completion {
 public:
  /// Call under the lock. If the executor's context has been destroyed, `things` is destroyed here.
  static void post(engine& owner, std::unique_ptr<disposal> things) noexcept {
    if (owner.executor()) owner.complete(*things.release());
  }

  void complete() override { delete this; }
  void destroy() noexcept override { delete this; }

  std::vector<std::shared_ptr<const void>> things;
};

/// An operation made of sub-operations. Nothing derives from it: a new one is a coroutine, the
/// *body*, which takes a `composed_op&` and is passed to `start_composed`.
///
/// The body runs under the engine's lock, so it must not block, and calls users' code only through
/// `upcall`. It may use `call`, `comm`, `rank`, the public members that follow `fail`, and the
/// engine's `settings`, but not the protocol, the links or the dispatcher. The operation succeeds
/// when the body has returned and every sub-operation has ended.
///
/// It fails on a cancellation or a timeout, if the body throws, or if a sub-operation, an upcall or
/// the stream fails. The body is then never resumed, and the operation ends once its sub-operations
/// have. A body that throws or returns destroys its variables before that, so whatever a
/// sub-operation uses belongs in `keep` or `scratch`.
///
/// A collective's body must not touch the user's buffers before its first wait: see `refuse`.
class composed_op final : public comm_op {
 public:
  using task = core::basic_task<composed_op>;
  using body_maker = std::function<task(composed_op&)>;

  /// The call of a sub-operation, plain or composed. The parent owns it; `retire` frees it early.
  class sub_op final : public internal_call, public core::hook<composed_op> {
   public:
    sub_op(composed_op& starter, detail::op_args&& arguments) noexcept
        : internal_call(std::move(arguments)), parent_(starter) {}

    void on_end(const error& failure) override;

    bool tolerated = false;  ///< Its failure does not fail its parent.

   private:
    composed_op& parent_;
  };

  struct awaiter : std::suspend_always {
    bool await_ready() const noexcept { return ready; }
    void await_suspend(std::coroutine_handle<> body) const noexcept { waiting = body; }

    std::coroutine_handle<>& waiting;
    bool ready;
  };

  /// Returns a new operation, on which the caller must call `run` or `refuse`.
  static composed_op& create(op_start&& start);
  ~composed_op() override;

  /// Under the lock: starts an operation that nobody waits for, and that is not counted or
  /// observed.
  static void detach(comm::engine& owner, comm_state& on, detail::op_kind what,
                     const options& settings, const body_maker& make);

  /// Runs the body `make(*this)` up to its first wait. The operation may be gone on return.
  template <class Make>
  void run(Make& make) {
    body_ = make(*this);
    body_.start();
    if (body_.done()) advance();
  }

  /// Fails a call whose communicator is closing, or whose `pending` has already been dropped. A
  /// dropped collective still runs its body up to the first wait, although its buffers may be gone:
  /// starting the prologue is how the other ranks learn of the cancellation.
  void refuse(const body_maker& make);

  void fail(const error& cause, fail_mode mode) override;

  // The rest of the public members are for the body.

  core::pool& pool;
  options& opts;
  const int size;  ///< The number of ranks in `comm`.
  op_stream stream;

  /// Waits for `wake`, a sub-operation's end, or an event on the stream. It may wake spuriously.
  awaiter event() noexcept { return {{}, waiting_, false}; }
  void wake() noexcept { protocol.operations.make_runnable(*this); }

  /// Adds `cost` to a running total, and yields to the loop when that nears a time slice's work.
  /// `cost` is the work just done, as the number of bytes that could have been copied in that time.
  awaiter yield_if_due(std::size_t cost) noexcept;

  /// Calls `work` on the executor, outside the lock, as users' functions and CUDA require. Await
  /// the result at once. If `work` throws, the operation fails with `name` in its error.
  awaiter upcall(std::string_view name, std::function<void()> work);

  /// Starts a sub-operation with no timeout: a collective on the private lane, which must be open,
  /// or a send or a receive on `stream`, which throws `exception` if the stream has ended.
  sub_op& start(detail::op_args args, sub_op_options extra = {});

  /// As the other `start`, for data that may be on a GPU. There, the sub-operation waits for the
  /// event `input` if that is set, and moves `pieces`, if there are any, instead of its buffers.
  sub_op& start(detail::op_args args, std::shared_ptr<CUevent_st> input, std::vector<piece> pieces,
                sub_op_options extra);

  /// Starts a collective on the private lane that launches each rank's `transfers` as one NCCL
  /// group, after the events that are set. Requires a GPU, and that the ranks' transfers match.
  sub_op& start_batch(std::vector<batch::entry> transfers, std::shared_ptr<CUevent_st> input,
                      cuda_event after);

  /// Starts a composed sub-operation, with the parent's options but no timeout or progress hook.
  /// It shares the private lane of the user's operation.
  sub_op& fork(const body_maker& make, bool tolerated = false);

  /// Starts an independent composed operation on the communicator, which nobody waits for.
  void detach(detail::op_kind what, const body_maker& make) {
    detach(engine, comm, what, {}, make);
  }

  /// Frees a sub-operation that has ended, and returns its error.
  error retire(sub_op& ended) noexcept;

  /// Reads the frames that have arrived, for a decision that cannot wait for the next poll.
  void read_links() { engine.links.drain(); }

  /// Breaks the communicator on every rank, as a mismatched collective does.
  void break_communicator(const error& cause) { protocol.failures.fail_context(*comm.ctx, cause); }

  void clear_deadline() noexcept { engine.operations.set_deadline(*this, core::never); }

  /// Opens a private lane, which every rank must do at the same point in the order of collectives.
  /// If the operation fails, that lane is aborted on every rank.
  void open_private_lane();
  const std::shared_ptr<comm_state>& lane() const noexcept { return lane_; }

  /// The ranks that the oldest collective on the private lane waits for, whoever has started it.
  std::vector<int> awaited_on_lane() const;

  /// Returns a number that no other private lane has. Rank 0 may call it as soon as the lane is
  /// open; any other rank only once rank 0's `open` frame has arrived.
  std::uint64_t unique_lane_id() const noexcept { return id_of_group(0, *lane_->ctx); }

  /// Makes a `T` that lasts until the sub-operations have ended, and is destroyed outside the lock.
  /// With `T&` as its type, an instance for a public `T` would match a pattern in exports.map.
  template <class T, class... Args>
  auto& keep(Args&&... args) {
    if (!kept_) kept_ = std::make_unique<disposal>();
    const auto made = std::make_shared<T>(std::forward<Args>(args)...);
    kept_->things.push_back(made);
    return *made;
  }

  /// Returns memory that lasts until the sub-operations have ended. If there is none, it throws
  /// `exception`, which fails only this operation, where `bad_alloc` would fail the engine.
  std::span<std::byte> scratch(std::size_t bytes);

  /// Set it once the operation has taken effect. It then succeeds even if it is cancelled or fails.
  bool irrevocable = false;

  /// If set, called when a failed operation ends, after its sub-operations have. It returns true if
  /// the operation has taken effect after all, which turns the failure into a success.
  std::function<bool()> has_succeeded;

  /// Set it once every send has started, so that the peer may succeed whatever happens here. If the
  /// operation then fails, and the sends are too far along to cancel, it waits up to
  /// `time_for_outcome` for the peer's outcome.
  bool has_sent_all = false;
  static constexpr std::chrono::milliseconds time_for_outcome{50};

  /// If set, a failure is passed to it, and the body goes on and decides the outcome. The operation
  /// still ends at once if it is dropped, or its executor is destroyed.
  std::function<void(const error&)> intercepts_failure;

  /// If set, turns the cause of a failure into the error that other ranks receive.
  std::function<error(const error&)> error_for_peers;

  /// If set, returns the ranks that a timeout names if no stream or sub-operation waits for a rank.
  std::function<std::vector<int>()> awaited;

  /// What a timeout's message says if it names no rank.
  std::string_view reason_for_wait;

  /// If set, called with the operation's error, or none, as it ends.
  std::function<void(const error&)> on_outcome;

 private:
  explicit composed_op(op_start&& start) noexcept;

  void advance() override;
  void on_end() override;
  bool has_taken_effect() const noexcept override { return irrevocable; }
  backends::buffer_use try_release_buffers() override;
  std::vector<int> waiting_for() override;
  std::string_view obstacle() const override { return reason_for_wait; }

  void fail_sub_ops(const error& cause, fail_mode mode);
  bool awaits_outcome(const error& cause, fail_mode mode);
  void require_memory() const;

  const composed_op* root_ = this;  // The operation that has the user's slot, and the lane.
  std::shared_ptr<comm_state> lane_;
  core::list<sub_op, composed_op> running_;
  core::list<sub_op, composed_op> ended_;
  error step_failure_;  // The first error of an upcall or an untolerated sub-operation.
  error held_failure_;  // Held back while the operation waits for its peer's outcome.
  bool in_upcall_ = false;
  std::size_t cost_ = 0;  // The running total of `yield_if_due`.
  std::list<core::pooled_array<std::byte>> scratch_;
  std::unique_ptr<disposal> kept_;
  std::coroutine_handle<> waiting_;
  task body_;
};

using sub_op = composed_op::sub_op;

/// Waits for `sub` and frees it. If `sub` fails and is not tolerated, the body is never resumed.
composed_op::task finish(composed_op& op, sub_op& sub);

}  // namespace convene::comm
