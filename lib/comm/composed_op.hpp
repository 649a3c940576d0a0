#pragma once

#include <chrono>
#include <coroutine>
#include <functional>
#include <list>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include <convene/communicator.hpp>

#include "backend/device_backend.hpp"
#include "core/task.hpp"
#include "mesh/protocol.hpp"

namespace convene::comm {

class engine;
class composed_op;
class comm_state;
struct op_state;

/// An operation, plain or composed, that a composed one has started. Only a split has a result.
class sub_op final : public detail::yielding<detail::operation, communicator>,
                     public core::hook<composed_op> {
 public:
  sub_op(composed_op& starter, detail::op_args&& arguments) noexcept
      : yielding(std::move(arguments)), parent(starter) {}

  void complete() override {}
  void destroy() noexcept override {}

  composed_op& parent;
  op_state* running = nullptr;
  bool tolerated = false;  ///< Its failure does not fail its parent.
};

/// How a sub-operation differs from a user's operation. Its arguments are not validated.
struct sub_op_options {
  bool via_mesh = false;      ///< It goes through the mesh, even if there is a backend.
  bool prologue = false;      ///< It is a collective of the communicator, not of the private lane.
  bool bypass_cache = false;  ///< It writes part of a whole that is too large to be worth caching.
  std::shared_ptr<const backends::preparation> prepared = nullptr;  ///< If it is on a GPU.
};

/// The objects from `composed_op::keep`, queued as a handler to be destroyed outside the lock.
class disposal final : public detail::completion {
 public:
  void complete() override { delete this; }
  void destroy() noexcept override { delete this; }

  std::vector<std::shared_ptr<const void>> things;
};

/// An operation made of sub-operations. Its body is a coroutine that runs under the engine's lock.
///
/// It fails as any operation does, and also if its body throws or a sub-operation or its stream
/// fails. The body is then never resumed, and the operation ends once its sub-operations have. The
/// body's variables may be destroyed sooner, so what those use belongs in `keep` or `scratch`.
class composed_op {
 public:
  using task = core::basic_task<composed_op>;

  composed_op(comm::engine& owner, op_state& self) noexcept;
  composed_op(const composed_op&) = delete;
  composed_op& operator=(const composed_op&) = delete;
  ~composed_op();

  comm::engine& engine;
  mesh::protocol& protocol;
  core::pool& pool;
  comm_state& comm;
  options& opts;
  const int rank;
  const int size;

  class awaiter {
   public:
    bool await_ready() const noexcept { return ready_; }
    void await_suspend(std::coroutine_handle<> waiting) const noexcept { op_.waiting_ = waiting; }
    void await_resume() const noexcept {}

   private:
    friend class composed_op;
    awaiter(composed_op& op, bool ready) noexcept : op_(op), ready_(ready) {}
    composed_op& op_;
    bool ready_;
  };

  /// Waits for `wake`, a sub-operation's end, or an event on the stream. It may wake spuriously.
  awaiter event() noexcept { return {*this, false}; }
  void wake() noexcept;

  /// Counts work, in the bytes that could have been copied meanwhile, and yields to the event loop
  /// when there has been enough.
  awaiter yield_if_due(std::size_t cost) noexcept;

  /// Calls `work` on the executor, outside the lock, as users' functions and CUDA require. If it
  /// throws, the operation fails with `name` in its error.
  awaiter upcall(std::string_view name, std::function<void()> work);

  /// Starts a sub-operation: a send or a receive on `stream()`, or a collective on `lane()`.
  sub_op& start(detail::op_args args, sub_op_options extra = {});

  /// Starts a composed sub-operation, whose body is `make(composed_op&)`. It has this one's
  /// options, but no timeout or progress hook.
  sub_op& fork(const std::function<task(composed_op&)>& make, bool tolerated = false);

  /// Starts an independent composed operation on the communicator, which nobody waits for.
  void detach(detail::op_kind kind, const std::function<task(composed_op&)>& make);

  /// Frees a sub-operation that has ended, and returns its error.
  error retire(sub_op& ended) noexcept;

  /// Makes `s` the operation's stream. It is closed at the end, with the operation's error if any.
  void adopt_stream(mesh::stream& s) noexcept;
  mesh::stream& stream() const noexcept { return *stream_; }
  mesh::stream& release_stream() noexcept;

  /// What to put in a field such as `mesh::stream::user`, so that the mesh wakes this operation.
  mesh::operation& as_user() const noexcept;

  /// Starts to accept a stream, which becomes the operation's own once `has_stream` is true.
  void accept(int from, const mesh::stream_topic& topic, bool outlasts_peers = false);
  bool has_stream() const noexcept { return stream_ != nullptr; }

  /// Fails the operation if its communicator breaks, for one with no stream or sub-operation.
  void watch_context();

  void clear_deadline();

  /// Opens a private lane, which every rank must do at the same point in the order of collectives.
  /// If the operation fails, that lane is aborted on every rank.
  void open_private_lane();
  const std::shared_ptr<comm_state>& lane() const noexcept { return lane_; }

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

  /// Fails the operation, from another one or `engine::with_protocol`. It may be gone on return.
  void fail(const error& cause);

  /// The operation has taken effect, so it succeeds even if it is now cancelled or fails.
  bool irrevocable = false;

  /// If set, says whether a failed operation has taken effect after all, and so succeeds. It is
  /// called once the sub-operations have ended.
  std::function<bool()> has_succeeded;

  /// The peer needs only the running sub-operations to succeed. If the operation fails now, and
  /// they are too far along to cancel, it waits up to `time_for_outcome` for the peer's outcome.
  bool has_sent_all = false;
  static constexpr std::chrono::milliseconds time_for_outcome{50};

  /// Reads the frames that have arrived, without waiting.
  void read_links();

  /// If set, turns the cause of a failure into the error that other ranks receive.
  std::function<error(const error&)> error_for_peers;

  /// If set, gives the ranks that a timeout names when no stream or sub-operation waits for any.
  std::function<std::vector<int>()> awaited;

 private:
  friend class engine;
  class pending_upcall;

  void cancel_accept() noexcept;
  error pending_failure();
  void require_memory() const;

  op_state& state_;
  mesh::stream* stream_ = nullptr;
  mesh::stream_acceptor acceptor_;
  std::shared_ptr<comm_state> lane_;
  core::list<sub_op, composed_op> running_;
  core::list<sub_op, composed_op> ended_;
  error sub_op_failure_;
  error held_failure_;  // Held back while the operation waits for its peer's outcome.
  pending_upcall* upcall_ = nullptr;
  std::size_t cost_ = 0;
  std::list<core::pooled_array<std::byte>> scratch_;
  std::unique_ptr<disposal> kept_;
  std::coroutine_handle<> waiting_;
  task body_;
};

/// Waits for `sub` and frees it. Unless `sub` is tolerated, this returns only if it has succeeded.
composed_op::task finish(composed_op& op, sub_op& sub);

}  // namespace convene::comm
