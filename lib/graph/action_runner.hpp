#pragma once

#include <span>

#include "graph/execution_table.hpp"
#include "graph/task_runner.hpp"

namespace convene::graphs {

/// The part of a `runner` that runs this rank's actions in the schedule's order, one execution
/// after another. It waits for each task to end, but only starts each collective.
class action_runner {
 public:
  action_runner(runner& owner, const schedule& share, std::shared_ptr<comm::engine> engine) noexcept
      : runner_(owner), schedule_(share), task_runner_(std::move(engine)) {}

  /// Starts actions until a task is running, an input is missing, or it is time to yield.
  void advance();

  bool is_task_running() const noexcept { return task_running_; }

  /// Cancels the running task, if any. Given a `number`, it cancels only that execution's task.
  void cancel_task(std::optional<std::uint64_t> number = {}) {
    if (task_running_ && number.value_or(current_) == current_) task_runner_.cancel();
  }

  /// Call this when the task has returned, and then `end_task` unless the plan has ended.
  void note_task_returned() noexcept { task_running_ = false; }
  void end_task(tensor&& value, error failure);

 private:
  using execution = execution_table::execution;

  void yield();
  void next_action() noexcept;
  void begin_task(execution& x, const schedule::action& a);
  void produce_result(tensor&& value, const fault& failure);
  void begin_collective(execution& x, const schedule::action& a);
  void end_collective(std::uint64_t number, const schedule::action& a, const fault& failure,
                      std::span<const tensor> results);

  runner& runner_;
  const schedule& schedule_;

  // The execution's number and the action's index of the running task, or else of the next action.
  std::uint64_t current_ = 0;
  std::size_t action_ = 0;
  std::size_t inputs_seen_ = 0;  // How many of that action's inputs are known to be ready.
  bool task_running_ = false;
  bool yielding_ = false;  // A long run of actions is paused until a posted handler resumes it.
  task_runner task_runner_;
};

}  // namespace convene::graphs
