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

/// How a sub-operation differs from a user's operation. Its arguments are not validated.
struct sub_op_options {
  bool via_mesh = false;      ///< It goes through the mesh, even if there is a backend.
  bool prologue = false;      ///< It is a collective of the communicator, not of the private lane.
  bool bypass_cache = false;  ///< It writes part of a whole that is too large to be worth caching.
  std::shared_ptr<const backends::preparation> prepared = nullptr;  ///< If it is on a GPU.
};

/// Objects that are queued as a handler, to be destroyed outside the lock.
class disposal final : public detail::completion {
 public:
  /// Under the lock.
  static void post(engine& owner, std::unique_ptr<disposal> things) noexcept {
    // Once the executor's context has been destroyed, nothing would run the handler.
    if (owner.executor()) owner.complete(*things.release());
  }

  void complete() override { delete this; }
  void destroy() noexcept override { delete this; }

  std::vector<std::shared_ptr<const void>> things;
};

/// An operation made of sub-operations. Its body is a coroutine that runs under the engine's lock.
/// `start_composed` starts one for a user's call.
///
/// It fails as any operation does, and also if its body throws or a sub-operation or its stream
/// fails. The body is then never resumed, and the operation ends once its sub-operations have. The
/// body's variables may be destroyed sooner, so what those use belongs in `keep` or `scratch`.
/// A collective's body must not touch the user's buffers before its first wait: see `refuse`.
class composed_op final : public comm_op {
 public:
  using task = core::basic_task<composed_op>;
  using body_maker = std::function<task(composed_op&)>;

  /// The call of an operation, plain or composed, that a composed one has started.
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

  /// Call `run` or `refuse` on the result.
  static composed_op& create(op_start&& start);
  ~composed_op() override;

  /// Runs the body `make(*this)` up to its first wait. The operation may be gone on return.
  template <class Make>
  void run(Make& make) {
    body_ = make(*this);
    body_.start();
    if (body_.done()) advance();
  }

  /// Fails a call whose communicator is closing, or whose `pending` has been dropped already.
  void refuse(const body_maker& make);

  void fail(const error& cause, fail_mode mode) override;

  // What a body uses.

  core::pool& pool;
  options& opts;
  const int size;
  op_stream stream;

  /// Waits for `wake`, a sub-operation's end, or an event on the stream. It may wake spuriously.
  awaiter event() noexcept { return {{}, waiting_, false}; }
  void wake() noexcept { protocol.operations.make_runnable(*this); }

  /// Counts work, in the bytes that could have been copied meanwhile, and yields to the event loop
  /// when there has been enough.
  awaiter yield_if_due(std::size_t cost) noexcept;

  /// Calls `work` on the executor, outside the lock, as users' functions and CUDA require. If it
  /// throws, the operation fails with `name` in its error.
  awaiter upcall(std::string_view name, std::function<void()> work);

  /// Starts a sub-operation: a send or a receive on `stream`, or, once `open_private_lane` has been
  /// called, a collective on that lane.
  sub_op& start(detail::op_args args, sub_op_options extra = {});

  /// As `start`, for data that may be on a GPU, where it is ready once `input` has fired, if that
  /// is set. `pieces`, if any, stand for its buffers there.
  sub_op& start(detail::op_args args, std::shared_ptr<CUevent_st> input, std::vector<piece> pieces,
                sub_op_options extra);

  /// Starts a composed sub-operation. It has this one's options, but no timeout or progress hook.
  sub_op& fork(const body_maker& make, bool tolerated = false);

  /// Starts an independent composed operation on the communicator, which nobody waits for.
  void detach(detail::op_kind what, const body_maker& make);

  /// Frees a sub-operation that has ended, and returns its error.
  error retire(sub_op& ended) noexcept;

  /// Takes in the frames that have arrived, for a decision that cannot wait for the loop.
  void read_links() { engine.links.drain(); }

  /// Breaks the communicator on every rank, as a mismatched collective does.
  void break_communicator(const error& cause) { protocol.failures.fail_context(*comm.ctx, cause); }

  void clear_deadline() noexcept { engine.operations.set_deadline(*this, core::never); }

  /// Opens a private lane, which every rank must do at the same point in the order of collectives.
  /// If the operation fails, that lane is aborted on every rank.
  void open_private_lane();
  const std::shared_ptr<comm_state>& lane() const noexcept { return lane_; }

  /// A number that no other private lane has. Only rank 0 can work it out at once.
  std::uint64_t unique_lane_id() const noexcept { return id_of_group(0, *lane_->ctx); }

  /// Makes a `T` that lasts until the sub-operations have ended, and is destroyed outside the lock.
  template <class T, class... Args>
  T& keep(Args&&... args) {
    if (!kept_) kept_ = std::make_unique<disposal>();
    const auto made = std::make_shared<T>(std::forward<Args>(args)...);
    kept_->things.push_back(made);
    return *made;
  }

  /// Memory that lasts until the sub-operations have ended. Running out fails only this operation.
  std::span<std::byte> scratch(std::size_t bytes);

  /// The operation has taken effect, so it succeeds even if it is now cancelled or fails.
  bool irrevocable = false;

  /// If set, says whether a failed operation has taken effect after all, and so succeeds. It is
  /// called once the sub-operations have ended.
  std::function<bool()> has_succeeded;

  /// Set once every send has started, so that the peer may succeed whatever happens here. If the
  /// operation fails now, and they are too far along to cancel, it waits up to `time_for_outcome`
  /// for the peer's outcome.
  bool has_sent_all = false;
  static constexpr std::chrono::milliseconds time_for_outcome{50};

  /// If set, turns the cause of a failure into the error that other ranks receive.
  std::function<error(const error&)> error_for_peers;

  /// If set, gives the ranks that a timeout names when no stream or sub-operation waits for any.
  std::function<std::vector<int>()> awaited;

 private:
  explicit composed_op(op_start&& start) noexcept;

  void advance() override;
  void on_end() override;
  bool has_taken_effect() const noexcept override { return irrevocable; }
  backends::buffer_use try_release_buffers() override;
  std::vector<int> waiting_for() override;

  void fail_sub_ops(const error& cause, fail_mode mode);
  bool awaits_outcome(const error& cause, fail_mode mode);
  void require_memory() const;

  const composed_op* root_ = this;  // The operation that has the user's cancellation slot.
  std::shared_ptr<comm_state> lane_;
  core::list<sub_op, composed_op> running_;
  core::list<sub_op, composed_op> ended_;
  error step_failure_;  // Of a sub-operation or an upcall.
  error held_failure_;  // Held back while the operation waits for its peer's outcome.
  bool in_upcall_ = false;
  std::size_t cost_ = 0;
  std::list<core::pooled_array<std::byte>> scratch_;
  std::unique_ptr<disposal> kept_;
  std::coroutine_handle<> waiting_;
  task body_;
};

using sub_op = composed_op::sub_op;

/// Waits for `sub` and frees it. Unless `sub` is tolerated, this returns only if it has succeeded.
composed_op::task finish(composed_op& op, sub_op& sub);

}  // namespace convene::comm
