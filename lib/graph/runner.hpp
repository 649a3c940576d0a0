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

  /// The plan's own lane. It has no operations, so closing its parent is noticed there at once.
  communicator comm;

  /// The plan's own communicators for this rank's collectives, and each step's index into them.
  std::vector<communicator> groups;
  std::vector<std::size_t> group_of;
};

/// One rank's part of a plan: a state machine, which users' calls and the completions of channels,
/// collectives and tasks drive, each as an entry. Under its lock it only starts things, and the
/// only users' code that it calls is the observer and the log sink.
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

  /// The last handle has gone.
  void release();

  // The rest is for its calls and its parts, under the lock.

  const compiled_plan& compiled() const noexcept { return made_; }
  std::shared_ptr<runner> share() { return std::static_pointer_cast<runner>(shared_from_this()); }
  bool is_driver() const noexcept { return rank_ == made_.driver; }
  bool has_a_part() const noexcept { return !schedule_.places.empty(); }

  /// Whether executions may go on here: the plan has not ended, and this rank drives or serves it.
  bool is_active() const noexcept { return !end_cause_ && (is_driver() || !serving_.empty()); }

  /// Ends the plan on this rank, or on every rank.
  void end(const error& cause, bool everywhere);
  bool has_ended() const noexcept { return static_cast<bool>(end_cause_); }

  /// `c` must be undecided.
  void fail_call(call_op& c, const error& cause);
  void conclude(detail::plan_call& user) noexcept;

  /// Has the tensors destroyed outside the lock, since their owners are users' code.
  void discard(std::vector<tensor> values);

  /// The handler of an operation that is about to start: `work(arguments...)`, as an entry.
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
  const operation_record record_base_;  // What its calls' records share.
  const schedule schedule_;

  call_op::queue waiting_;  // Executions that have yet to begin.
  call_op::queue running_;
  call_op::queue serving_;
  call_op::queue closers_;
  std::size_t awaited_ = 0;  // The operations whose handler from `then` has yet to run.

  error end_cause_;  // Why the plan has ended.
  error failure_;    // An entry has thrown this, and may be half done.
  bool closing_ = false;
  bool dropped_ = false;

  // The watch stops only after the handlers, which mostly start the next execution. The loop counts
  // as busy until then, so that its timer is not set anew for each.
  watch_state watch_ = watch_state::off;
  asio::cancellation_signal stop_watch_;
  bool idle_is_due_ = false;

 public:
  // Its parts, which come last since they use the schedule.
  execution_table executions;
  action_runner actions;
  edge_io edges;
};

}  // namespace convene::graphs
