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

/// An operation or an errand that an errand has started. Only a split yields something.
class sub_op final : public detail::yielding<detail::operation, communicator>,
                     public core::hook<composed_op> {
 public:
  sub_op(composed_op& starter, detail::op_args&& arguments) noexcept
      : yielding(std::move(arguments)), parent(starter) {}

  void complete() override {}
  void destroy() noexcept override {}

  composed_op& parent;
  op_state* running = nullptr;
  bool tolerated = false;  ///< Its failure is not its parent's.
};

/// How a step differs from a user's operation. Nobody checks its arguments.
struct sub_op_options {
  bool control = false;       ///< It goes through the mesh, even if there is a backend.
  bool prologue = false;      ///< It takes the errand's place among the communicator's collectives.
  bool bypass_cache = false;  ///< It writes part of a whole that is too large to be worth caching.
  std::shared_ptr<const backends::preparation> prepared = nullptr;  ///< If it is on a GPU.
};

/// What an errand has kept, on its way to being destroyed among the handlers.
class disposal final : public detail::completion {
 public:
  void complete() override { delete this; }
  void destroy() noexcept override { delete this; }

  std::vector<std::shared_ptr<const void>> things;
};

/// An operation of many steps, whose script is a coroutine that runs under the engine's lock.
///
/// It fails if its script throws, if a step fails, if its line does, or like any job. The script is
/// then never resumed, and the errand ends once its steps have. As a script's variables may go
/// sooner, whatever a step uses belongs in `keep` or `scratch`.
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

  /// Waits until `wake`, which a step's end and a line also call. It may return for no reason.
  awaiter event() noexcept { return {*this, false}; }
  void wake() noexcept;

  /// Counts work, in the bytes that could have been copied meanwhile, and gives the loop back for a
  /// moment when there has been enough.
  awaiter yield_if_due(std::size_t cost) noexcept;

  /// Calls `work` on the executor, outside the lock, as users' functions and CUDA must be. If it
  /// throws, the errand fails with `name` in its error.
  awaiter upcall(std::string_view name, std::function<void()> work);

  /// A send or a receive goes on the errand's line, and a collective on its lane.
  sub_op& start(detail::op_args args, sub_op_options extra = {});

  /// Starts an errand beside this one, whose script is `make(errand&)`. It has the same options,
  /// but no timeout or progress hook.
  sub_op& fork(const std::function<task(composed_op&)>& make, bool tolerated = false);

  /// The same, for one that is an operation of the communicator and that nobody waits for.
  void detach(detail::op_kind kind, const std::function<task(composed_op&)>& make);

  /// Frees a step that has ended, and gives its error.
  error retire(sub_op& ended) noexcept;

  /// Makes `w` the errand's line. It is hung up at the end, with the errand's error if it has one.
  void adopt_stream(mesh::stream& s) noexcept;
  mesh::stream& stream() const noexcept { return *stream_; }
  mesh::stream& release_stream() noexcept;

  /// For `line()` and `mesh::line::user`.
  mesh::operation& as_user() const noexcept;

  /// Listens for a line, which is the errand's once `has_line`.
  void accept(int from, const mesh::stream_topic& topic, bool outlasts_peers = false);
  bool has_stream() const noexcept { return stream_ != nullptr; }

  /// Has it fail if its communicator breaks, for one that has no line or step to tell it.
  void watch_context();

  void clear_deadline();

  /// Opens the errand's lane, which every rank does at the same place in the order of collectives.
  /// If the errand fails, so does all on that lane, on every rank.
  void open_lane();
  const std::shared_ptr<comm_state>& lane() const noexcept { return lane_; }

  /// A `T` that lasts until the steps have ended, and is then destroyed outside the lock.
  template <class T, class... Args>
  T& keep(Args&&... args) {
    if (!kept_) kept_ = std::make_unique<disposal>();
    const auto made = std::make_shared<T>(std::forward<Args>(args)...);
    kept_->things.push_back(made);
    return *made;
  }

  /// Memory that lasts as long. If there is none, only the errand fails.
  std::span<std::byte> scratch(std::size_t bytes);

  /// Fails it, from another errand or from `engine::attend`. It may be gone on return.
  void fail(const error& cause);

  /// Its work is done for good, so it succeeds even if it is cut short.
  bool irrevocable = false;

  /// Says whether it has done its work after all, for one that was cut short and whose steps have
  /// ended.
  std::function<bool()> has_succeeded;

  /// Its peer needs nothing more than its running steps to succeed. If it is cut short now, and
  /// they are too far gone to stop, it waits for that peer's outcome, for `time_for_outcome` at
  /// most.
  bool has_sent_all = false;
  static constexpr std::chrono::milliseconds time_for_outcome{50};

  /// Takes in the frames that have come, without waiting.
  void read_links();

  /// What other ranks are to hear instead of the cause of a failure, if it is set.
  std::function<error(const error&)> error_for_peers;

  /// The ranks that a timeout names, if it is set and no line or step tells.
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
  std::shared_ptr<comm_state> lane_;  // Its lane's.
  core::list<sub_op, composed_op> running_;
  core::list<sub_op, composed_op> ended_;
  error sub_op_failure_;
  error held_failure_;  // While it waits for its peer's outcome.
  pending_upcall* upcall_ = nullptr;
  std::size_t cost_ = 0;
  std::list<core::pooled_array<std::byte>> scratch_;
  std::unique_ptr<disposal> kept_;
  std::coroutine_handle<> waiting_;
  task body_;
};

/// Waits for `s` and frees it. A step that is not tolerated has succeeded by then.
composed_op::task finish(composed_op& op, sub_op& sub);

}  // namespace convene::comm
