#pragma once

#include <span>

#include "graph/execution_table.hpp"
#include "graph/task_runner.hpp"

namespace convene::graphs {

/// Goes through this rank's actions in the schedule's order, execution after execution. It waits
/// for each task, but only starts each collective.
class action_runner {
 public:
  action_runner(runner& owner, const schedule& share, std::shared_ptr<comm::engine> engine) noexcept
      : runner_(owner), schedule_(share), task_runner_(std::move(engine)) {}

  /// Goes as far as it can without waiting.
  void advance();

  bool is_task_running() const noexcept { return task_running_; }

  /// Cancels the task that is running, if any, or only if it belongs to execution `number`.
  void cancel_task(std::optional<std::uint64_t> number = {}) {
    if (task_running_ && number.value_or(current_) == current_) task_runner_.cancel();
  }

  /// Call when the task has ended, and then `end_task` unless the plan has too.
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

  // The next action, or the task that is running.
  std::uint64_t current_ = 0;
  std::size_t action_ = 0;
  std::size_t inputs_seen_ = 0;  // How many of its inputs are known to be ready.
  bool task_running_ = false;
  bool yielding_ = false;  // To the loop, in a long run of steps.
  task_runner task_runner_;
};

}  // namespace convene::graphs
