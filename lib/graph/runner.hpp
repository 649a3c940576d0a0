#pragma once

#include <memory>
#include <vector>

#include "graph/action_runner.hpp"
#include "graph/edge_io.hpp"

namespace convene::graphs {

/// What `compile` has worked out on one rank.
struct compiled_plan {
  graph source;
  int driver = 0;
  cuda_stream stream = nullptr;

  /// The plan's own lane. The edges use a lane under it, so it has no operations itself, and
  /// the closing of its parent is noticed on it at once.
  communicator comm;

  /// The plan's own communicators for this rank's collectives, and each step's index into them.
  std::vector<communicator> groups;
  std::vector<std::size_t> group_of;
};

/// Runs one rank's part of a plan. It is a state machine, driven by users' calls and by the
/// completions of channels, collectives and tasks, each as an entry. Its lock is not the engine's.
/// Under that lock it only starts things, and calls no users' code but the observer and log sink.
class runner final : public async::progress_loop, public task_runner::client {
 public:
  static std::shared_ptr<runner> create(compiled_plan&& given);
  explicit runner(compiled_plan&& given);

  const definition& source() const noexcept { return graph_; }
  int driver() const noexcept { return made_.driver; }
  int rank() const noexcept { return rank_; }
  comm::engine& engine() const noexcept { return *engine_; }
  operation_record describe(detail::plan_verb verb, std::size_t bytes) const;

  // Any thread may call these.
  void start(detail::plan_call& user, asio::cancellation_slot slot);
  void abort();

  /// Called when the last handle has been dropped.
  void release();

  // The rest is for `call_op` and the runner's parts, under the lock.

  const compiled_plan& compiled() const noexcept { return made_; }
  std::shared_ptr<runner> share() { return std::static_pointer_cast<runner>(shared_from_this()); }
  bool is_driver() const noexcept { return rank_ == made_.driver; }
  bool has_a_part() const noexcept { return !schedule_.places.empty(); }

  /// Whether executions may run here: the plan has not ended, and this rank drives or serves it.
  bool is_active() const noexcept { return !end_cause_ && (is_driver() || !serving_.empty()); }

  /// Ends the plan on this rank, or on every rank.
  void end(const error& cause, bool everywhere);
  bool has_ended() const noexcept { return static_cast<bool>(end_cause_); }

  /// Fails `c`, which must be undecided, and cancels its execution if that has begun.
  void fail_call(call_op& c, const error& cause);
  void conclude(detail::plan_call& user) noexcept;

  /// Destroys the tensors later, outside the lock, since their owners' destructors are users' code.
  void discard(std::vector<tensor> values);

  /// Returns a completion handler that runs `work(arguments...)` as an entry. It must be given to
  /// an operation, since `serve` and `close` do not complete until every such handler has run.
  template <class Work>
  auto then(Work work) {
    ++awaited_;
    return [self = share(), work = std::move(work)](const auto&... outcome) {
      self->enter_and_wait([&] {
        --self->awaited_;
        work(outcome...);
      });
    };
  }

 private:
  enum class watch_state { off, on, stopping };

  bool begin_entry() override { return !failure_ && !stopped() && !engine_->stopped(); }
  void end_entry() override;
  bool needs_polling() const override { return false; }
  bool busy() const override {
    return !operations.empty() || actions.is_task_running() || watch_ == watch_state::on;
  }
  void stop() override;
  void fail(const error& cause) noexcept override;
  void task_ended(tensor value, error failure, bool fatal) override;

  void accept(call_op& c);
  void retire_and_admit();
  void update_watch();
  void go_idle();
  bool needs_watch() const noexcept { return !end_cause_ && (!operations.empty() || awaited_ > 0); }

  compiled_plan made_;
  const definition& graph_;
  const std::shared_ptr<comm::engine> engine_;
  const int rank_;
  const operation_record record_base_;  // The fields that are the same in every call's record.
  const schedule schedule_;

  call_op::queue waiting_;  // `execute` calls that wait for their turn.
  call_op::queue running_;  // `execute` calls whose executions have begun.
  call_op::queue serving_;
  call_op::queue closers_;
  std::size_t awaited_ = 0;  // The operations whose handler from `then` has yet to run.

  error end_cause_;  // Why the plan has ended.
  error failure_;    // An entry has thrown this, so the state may be inconsistent.
  bool closing_ = false;
  bool dropped_ = false;

  // The watch is a `failed()` on the plan's lane, by which this rank learns that the plan has ended
  // elsewhere. An idle plan cancels it, so that the executor can run out of work. That is put off
  // until the users' handlers have run, since they mostly start the next execution. The loop counts
  // as busy until then, so that its timer is not set anew for each execution.
  watch_state watch_ = watch_state::off;
  asio::cancellation_signal stop_watch_;
  bool idle_is_due_ = false;  // A call of `go_idle` has been posted.

 public:
  // The parts are declared last, since their constructors use `schedule_`.
  execution_table executions;
  action_runner actions;
  edge_io edges;
};

}  // namespace convene::graphs
