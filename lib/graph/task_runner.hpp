#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include <asio/awaitable.hpp>

#include "comm/engine.hpp"
#include "graph/definition.hpp"

namespace convene::graphs {

/// Runs a rank's tasks one at a time, each on its own executor or else on the engine's. It posts
/// itself to the engine as a `completion` to report a task's end, or to call a short plain task.
class task_runner final : private detail::completion {
 public:
  class client {
   public:
    /// Called on the engine's executor, never inside `start`. If `fatal`, no task may follow.
    virtual void task_ended(tensor value, error failure, bool fatal) = 0;

   protected:
    ~client() = default;
  };

  explicit task_runner(std::shared_ptr<comm::engine> engine) noexcept
      : engine_(std::move(engine)) {}

  /// Starts the task on `arguments`. `owner` must keep this object and `task` alive.
  void start(std::shared_ptr<client> owner, const step& task);

  /// Skips a task that has yet to begin, or cancels a coroutine. It must not race with `start`.
  void cancel();

  /// The caller fills this in before `start`, and must not touch it while a task runs.
  std::vector<tensor> arguments;

 private:
  class work_guard;
  struct cancel_state;

  void complete() override;
  void destroy() noexcept override;

  bool is_skipped();
  void call() noexcept;
  asio::awaitable<void> await_task();
  void spawn(const std::shared_ptr<cancel_state>& stop);
  void record_exception() noexcept;

  const std::shared_ptr<comm::engine> engine_;
  std::shared_ptr<client> owner_;
  const step* task_ = nullptr;
  std::weak_ptr<cancel_state> cancellation_;  // Weak: the state must not outlive its executor.
  tensor value_;
  std::atomic<bool> cancelled_{false};
  bool executor_gone_ = false;  // The task's executor has been destroyed.
  bool is_direct_ = false;      // The task is called from the engine's queue.
  bool was_long_ = false;       // The last plain task held the engine's executor too long.
};

}  // namespace convene::graphs
