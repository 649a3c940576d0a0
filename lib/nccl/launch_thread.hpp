#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "backend/shared_order.hpp"
#include "core/spin_policy.hpp"
#include "nccl/strided_launch.hpp"
#include "nccl/task_queue.hpp"

namespace convene::nccl {

/// The thread that launches all of a GPU's operations: one at a time, in the order given, each to
/// run after the one before. NCCL's kernels wait for each other across ranks, and any other order
/// could deadlock. It also watches for NCCL's errors, and finishes the tasks that have failed.
class launch_thread {
 public:
  /// Returns the process's launch thread for `device`. It ends after the last pointer is dropped.
  static std::shared_ptr<launch_thread> share(int device);

  // Any thread may call these. None waits.

  std::shared_ptr<communicator> add_communicator(const settings& chosen, const void* world,
                                                 int rank, int size);

  /// If `next` is a turn and the GPU is idle, this grants it without waiting for the thread.
  void submit(const task_ptr& next);

  /// Wakes the thread. The backend calls this at initiation, so that it is awake for the task.
  void wake() { device_->wake_launch_thread.notify(); }

  /// Whether this thread polls every completion event in the engines' place. It does so while a
  /// communicator is being torn down, when a call to CUDA might stall an engine.
  bool polls_for_all() const noexcept { return device_->teardowns.load() > 0; }

  /// Whether any launched task waits for the work on a user's stream. It calls CUDA.
  bool awaits_producer();

  /// As `device_backend::abort_blockers_later`, for a thread that waits for `stuck`'s tasks.
  void abort_blockers_later(std::shared_ptr<communicator> stuck, bool serves_world);

  backends::shared_order order;

 private:
  void run();
  bool take_submissions();
  bool begin_next();
  void launch();
  void order_input(const task& t) const;
  bool advance_current();
  bool advance_setup(task& t);
  bool advance_turn(const task& t);
  void mark_launched(const cuda::pooled_event& done);
  bool advance_launch(communicator& comm);
  bool retire_communicators();
  void free_retired();
  core::time_point time_to_free() const;
  core::time_point next_poll(core::time_point now) const;

  const std::shared_ptr<device_state> device_ = std::make_shared<device_state>();

  struct submissions {
    std::vector<std::shared_ptr<communicator>> comms;
    std::vector<task_ptr> tasks;
    std::vector<blocked_thread> stuck;
    std::shared_ptr<void> exit_delay;  // Set once the last copy from `share` has gone.
  };
  std::mutex mutex_;  // Guards the next four members.
  std::weak_ptr<task> last_launched_;
  // The one or two tasks of the last strided launch, which count as launched only after the kernel.
  std::array<std::weak_ptr<task>, 2> strided_tasks_;
  std::weak_ptr<void> hold_;  // The `preparation::hold` of the last task that freed memory.
  submissions submissions_;

  // Only the launch thread uses the rest.
  cuda::gpu* gpu_ = nullptr;
  std::vector<std::shared_ptr<communicator>> comms_;    // Until they are retired.
  std::vector<std::shared_ptr<communicator>> unfreed_;  // Retired, and not yet allowed to free.
  task_queue tasks_;
  std::optional<strided_launch> strided_;  // Set while the current tasks are strided.
  core::spin_policy spin_;
  std::shared_ptr<void> exit_delay_;
  core::time_point last_progress_;
};

}  // namespace convene::nccl
