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
#include "mesh/node.hpp"

namespace convene::comm {

class engine;
class errand;
class session;
struct job;

/// An operation or an errand that an errand has started. Only a split yields something.
class step final : public detail::yielding<detail::operation, communicator>,
                   public core::hook<errand> {
 public:
  step(errand& starter, detail::request&& arguments) noexcept
      : yielding(std::move(arguments)), parent(starter) {}

  void complete() override {}
  void destroy() noexcept override {}

  errand& parent;
  job* running = nullptr;
  bool tolerated = false;  ///< Its failure is not its parent's.
};

/// How a step differs from a user's operation. Nobody checks its arguments.
struct step_terms {
  bool control = false;     ///< It goes through the mesh, even if there is a backend.
  bool opening = false;     ///< It takes the errand's place among the communicator's collectives.
  bool past_cache = false;  ///< It writes part of a whole that is too large to be worth caching.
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
class errand {
 public:
  using task = core::basic_task<errand>;

  errand(engine& runner, job& self) noexcept;
  errand(const errand&) = delete;
  errand& operator=(const errand&) = delete;
  ~errand();

  engine& host;
  mesh::node& node;
  core::pool& pool;
  session& group;
  options& opts;
  const int rank;
  const int size;

  class awaiter {
   public:
    bool await_ready() const noexcept { return ready_; }
    void await_suspend(std::coroutine_handle<> waiting) const noexcept {
      errand_.waiting_ = waiting;
    }
    void await_resume() const noexcept {}

   private:
    friend class errand;
    awaiter(errand& e, bool ready) noexcept : errand_(e), ready_(ready) {}
    errand& errand_;
    bool ready_;
  };

  /// Waits until `wake`, which a step's end and a line also call. It may return for no reason.
  awaiter event() noexcept { return {*this, false}; }
  void wake() noexcept;

  /// Counts work, in the bytes that could have been copied meanwhile, and gives the loop back for a
  /// moment when there has been enough.
  awaiter pace(std::size_t effort) noexcept;

  /// Calls `work` on the executor, outside the lock, as users' functions and CUDA must be. If it
  /// throws, the errand fails with `name` in its error.
  awaiter outside(std::string_view name, std::function<void()> work);

  /// A send or a receive goes on the errand's line, and a collective on its lane.
  step& start(detail::request args, step_terms terms = {});

  /// Starts an errand beside this one, whose script is `make(errand&)`. It has the same options,
  /// but no timeout or progress hook.
  step& fork(const std::function<task(errand&)>& make, bool tolerated = false);

  /// The same, for one that is an operation of the communicator and that nobody waits for.
  void detach(detail::op_kind kind, const std::function<task(errand&)>& make);

  /// Frees a step that has ended, and gives its error.
  error retire(step& ended) noexcept;

  /// Makes `w` the errand's line. It is hung up at the end, with the errand's error if it has one.
  void take_line(mesh::line& w) noexcept;
  mesh::line& line() const noexcept { return *line_; }
  mesh::line& release_line() noexcept;

  /// For `line()` and `mesh::line::user`.
  mesh::exchange& as_user() const noexcept;

  /// Listens for a line, which is the errand's once `has_line`.
  void listen(int from, const mesh::topic& subject, bool outlasts_peers = false);
  bool has_line() const noexcept { return line_ != nullptr; }

  /// Has it fail if its communicator breaks, for one that has no line or step to tell it.
  void watch_lane();

  void lift_deadline();

  /// Opens the errand's lane, which every rank does at the same place in the order of collectives.
  /// If the errand fails, so does all on that lane, on every rank.
  void open_lane();
  const std::shared_ptr<session>& lane() const noexcept { return inner_; }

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
  void call_off(const error& cause);

  /// Its work is done for good, so it succeeds even if it is cut short.
  bool past_recall = false;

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
  std::function<error(const error&)> reword;

  /// The ranks that a timeout names, if it is set and no line or step tells.
  std::function<std::vector<int>()> awaited;

 private:
  friend class engine;
  class excursion;

  void stop_listening() noexcept;
  error trouble();
  void require_memory() const;

  job& job_;
  mesh::line* line_ = nullptr;
  mesh::listener ear_;
  std::shared_ptr<session> inner_;  // Its lane's.
  core::list<step, errand> running_;
  core::list<step, errand> ended_;
  error failed_step_;
  error interruption_;  // While it waits for its peer's outcome.
  excursion* away_ = nullptr;
  std::size_t effort_ = 0;
  std::list<core::pooled_array<std::byte>> scratch_;
  std::unique_ptr<disposal> kept_;
  std::coroutine_handle<> waiting_;
  task script_;
};

/// Waits for `s` and frees it. A step that is not tolerated has succeeded by then.
errand::task finish(errand& e, step& s);

}  // namespace convene::comm
