#pragma once

#include <deque>
#include <memory>
#include <set>
#include <vector>

#include "graph/call_op.hpp"
#include "graph/edges.hpp"
#include "graph/schedule.hpp"
#include "graph/task_runner.hpp"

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

  // For its calls, under the lock.

  /// `c` must be undecided.
  void fail_call(call_op& c, const error& cause);
  void conclude(detail::plan_call& user) noexcept;
  std::vector<int> missing_producers(std::uint64_t number);
  std::size_t in_flight() const noexcept { return live_.size(); }

 private:
  /// A node in one execution.
  struct cell {
    tensor value;
    fault failure;
    std::size_t uses = 0;  ///< Those that are left. The last takes the tensor.
    bool ready = false;
  };

  struct execution {
    std::vector<cell> cells;      ///< By place.
    std::size_t outstanding = 0;  ///< The actions, sends and receives that are left.
    std::size_t missing = 0;      ///< The outputs that have yet to come.
    call_op* caller = nullptr;
    fault cancelled;
  };

  enum class watch_state { off, on, stopping };

  std::shared_ptr<runner> share() { return std::static_pointer_cast<runner>(shared_from_this()); }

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

  // runner.cpp: users' calls, and the plan's life.
  bool begin_entry() override { return !failure_ && !stopped() && !engine_->stopped(); }
  void end_entry() override;
  bool needs_polling() const override { return false; }
  bool busy() const override {
    return !operations.empty() || task_running_ || watch_ == watch_state::on;
  }
  void stop() override;
  void fail(const error& cause) noexcept override;

  void accept(call_op& c);
  void end(const error& cause, bool everywhere);
  void update_watch();
  void go_idle();
  bool is_driver() const noexcept { return rank_ == made_.driver; }
  bool is_active() const noexcept { return !end_cause_ && (is_driver() || !serving_.empty()); }
  bool needs_watch() const noexcept { return !end_cause_ && (!operations.empty() || awaited_ > 0); }

  // runner_executions.cpp: admitting and retiring executions, and running their steps.
  execution& at(std::uint64_t number);
  std::uint64_t newest() const noexcept { return oldest_ + live_.size(); }
  void retire_and_admit();
  void admit(call_op& c);
  void deliver(std::uint64_t number, std::size_t place, tensor value, const fault& failure);
  void produce(std::uint64_t number, std::size_t place, tensor value, fault failure);
  static tensor take(cell& c);
  fault take_all(execution& x, const std::vector<std::size_t>& places, std::vector<tensor>& values);
  void complete_call(execution& x);
  void cancel(std::uint64_t number, const error& cause);
  void advance_program();
  void yield();
  void next_action() noexcept;
  void begin_task(execution& x, const schedule::action& a);
  void task_ended(tensor value, error failure, bool fatal) override;
  void end_task(tensor value, const fault& failure);
  void begin_collective(execution& x, const schedule::action& a);
  void end_collective(std::uint64_t number, const schedule::action& a, const fault& failure,
                      std::span<const tensor> results);
  void discard(std::vector<tensor> values);

  // runner_transfers.cpp: edges, and the cancellation channels.
  void open_channels();
  void read_all();
  void read(std::size_t index);
  bool survives(in_edge& in, const error& failure);
  void on_read(std::size_t index, const error& failure, const bundle& value);
  void stop_reading();
  void write(std::size_t index);
  void on_written(std::size_t index, const error& failure);
  void announce_cancellation(std::uint64_t number, const error& cause);
  void read_control();
  void on_control(const error& failure, const bundle& value);
  void close_channels();

  compiled_plan made_;
  const definition& graph_;
  const std::shared_ptr<comm::engine> engine_;
  const int rank_;
  const operation_record record_base_;  // What its calls' records share.
  const schedule schedule_;
  const bool has_a_part_;

  call_op::queue waiting_;  // Executions that have yet to begin.
  call_op::queue running_;
  call_op::queue serving_;
  call_op::queue closers_;
  std::size_t awaited_ = 0;  // The operations whose handler from `then` has yet to run.

  std::deque<execution> live_;
  std::uint64_t oldest_ = 0;
  std::vector<std::vector<cell>> spare_;                  // Kept for their memory.
  std::set<std::uint64_t> cancelled_early_;               // Cancelled before they were live here.
  std::vector<std::optional<const_tensor_view>> shapes_;  // By place, of the static ones.

  // The next action, or the task that is running.
  std::uint64_t current_ = 0;
  std::size_t action_ = 0;
  std::size_t inputs_seen_ = 0;  // How many of its inputs are known to be ready.
  bool task_running_ = false;
  bool yielding_ = false;  // To the loop, in a long run of steps.
  task_runner task_runner_;

  std::vector<in_edge> in_edges_;
  std::vector<out_edge> out_edges_;
  intake recycling_ = recycling_intake();
  in_edge cancel_edge_;
  std::vector<channel> cancel_channels_;  // The driver's, to the ranks that have a part.
  // The driver's, to the other ranks. Nothing is written, but they learn when the driver leaves.
  std::vector<channel> unused_channels_;

  error end_cause_;  // Why the plan has ended.
  error failure_;    // An entry has thrown this, and may be half done.
  bool closing_ = false;
  bool dropped_ = false;

  // The watch stops only after the handlers, which mostly start the next execution. The loop counts
  // as busy until then, so that its timer is not set anew for each.
  watch_state watch_ = watch_state::off;
  asio::cancellation_signal stop_watch_;
  bool idle_is_due_ = false;
};

}  // namespace convene::graphs
