#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "nccl/task.hpp"

namespace convene::nccl {

using task_ptr = std::shared_ptr<task>;

/// A thread that is blocked until `stuck`'s tasks have finished, as `device_backend` describes.
struct blocked_thread {
  std::shared_ptr<communicator> stuck;
  bool serves_world;
  core::time_point since;
};

/// A launch thread's tasks. Each is queued, then current while it is being launched, and then
/// launched until it has run. If its communicator fails, it moves to the list of failed tasks.
///
/// Only the launch thread uses it. `polls_all` is `launch_thread::polls_for_all()`.
class task_queue {
 public:
  void add(task_ptr t) {
    t->comm->retired() ? failed_.push_back(std::move(t)) : queued_.push_back(std::move(t));
  }
  void add(blocked_thread blocked) { stuck_.push_back(std::move(blocked)); }

  /// Makes the next task current, if there is none and the GPU has room. Returns whether it did.
  bool take_next();

  /// The tasks being launched: none, one, or a send to this rank together with its receive.
  const std::vector<task_ptr>& current() const noexcept { return current_; }

  /// Finishes the current task, which is a step of the bootstrap, as a success. If it
  /// `has_freed` memory, no other task is taken until its `preparation::hold` has expired.
  void finish_current(bool has_freed);

  /// Records that the current tasks are on their stream, with the event `done` after them.
  void mark_launched(const cuda::pooled_event& done);
  task_ptr last_launched() const noexcept { return launched_.empty() ? nullptr : launched_.back(); }

  /// Finishes the launched tasks that have run. Returns whether any has left the GPU.
  bool reap(bool polls_all);

  /// Asks NCCL for the errors of the communicators that have tasks on the GPU, every 10 ms.
  void check_health(core::time_point now);

  /// Moves the queued and current tasks of a failed communicator to the list of failed tasks.
  void fail_tasks(const communicator& failed);

  /// Finishes the failed tasks whose buffers are free and whose `report_at` has come. Returns
  /// whether there were any.
  bool finish_failed(core::time_point now);

  /// A kernel that is ahead of a stuck communicator's may be waiting for a peer, and that peer for
  /// the very thread that is blocked. This aborts such kernels after 3 s, and leaves the others.
  void abort_blockers(core::time_point now);

  bool has_unfinished() const noexcept { return !launched_.empty() || !failed_.empty(); }
  bool is_idle() const noexcept;
  bool needs_polling(bool polls_all) const {
    // Nothing signals the end of a hold, so a queued task has to be polled for.
    return !queued_.empty() || !current_.empty() || !failed_.empty() || awaits_event(polls_all);
  }
  core::time_point next_health_check() const noexcept {
    return launched_.empty() ? core::never : next_health_check_;
  }

 private:
  bool is_full() const;
  bool awaits_event(bool polls_all) const;

  std::deque<task_ptr> queued_;
  std::vector<task_ptr> current_;
  std::deque<task_ptr> launched_;
  std::vector<task_ptr> failed_;  // Each has run, or never will, or is `in_doubt`.
  std::vector<blocked_thread> stuck_;
  std::weak_ptr<void> hold_;
  core::time_point next_health_check_;
};

}  // namespace convene::nccl
