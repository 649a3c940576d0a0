#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include <asio/awaitable.hpp>

#include "comm/engine.hpp"
#include "graph/definition.hpp"

namespace convene::graphs {

/// Runs a rank's tasks, one at a time, each where it belongs.
class task_runner final : private detail::completion {
 public:
  class client {
   public:
    /// On the engine's executor, and never inside `start`. If it is `fatal`, no task may follow.
    virtual void task_ended(tensor value, error failure, bool fatal) = 0;

   protected:
    ~client() = default;
  };

  explicit task_runner(std::shared_ptr<comm::engine> engine) noexcept
      : engine_(std::move(engine)) {}

  /// Calls the task with `arguments`. `owner` keeps this object and `task`.
  void start(std::shared_ptr<client> owner, const step& task);

  /// Skips a task that has yet to begin, or cancels a coroutine. The caller orders it with `start`.
  void cancel();

  /// The caller's, between tasks.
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
  std::weak_ptr<cancel_state> cancellation_;  // Handlers own it, since it refers to an executor.
  tensor value_;
  std::atomic<bool> cancelled_{false};
  bool executor_gone_ = false;  // The task's executor has been destroyed.
  bool is_direct_ = false;      // The task is called from the engine's queue.
  bool was_long_ = false;       // The last plain task has kept the links waiting.
};

}  // namespace convene::graphs
