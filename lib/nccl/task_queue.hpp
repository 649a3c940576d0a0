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

  /// The current task if it is a turn, which is then waiting for its holder. Otherwise null.
  task* open_turn() const noexcept {
    return !current_.empty() && current_[0]->as_turn() != nullptr ? current_[0].get() : nullptr;
  }

  /// Finishes the current task, which has left nothing on the GPU, as a success.
  void finish_current();

  /// Records that the current tasks are on their stream, with the event `done` after them.
  void mark_launched(const cuda::pooled_event& done);
  task_ptr last_launched() const noexcept { return launched_.empty() ? nullptr : launched_.back(); }

  /// Finishes the launched tasks that have run. Returns whether any has left the GPU.
  bool reap(bool polls_all);

  /// Asks NCCL for the errors of the communicators that have tasks on the GPU, every 10 ms. It also
  /// fails a turn that is overdue, since the engine's thread may be blocked behind its kernels.
  void check_health(core::time_point now);

  /// Moves the queued and current tasks of a failed communicator to the list of failed tasks. Its
  /// launched turns go too: their events follow the user's own work, which may never end.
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
    // The end of a turn wakes the thread, but nothing signals the end of a `preparation::hold`.
    const bool has_next = open_turn() == nullptr && (!queued_.empty() || !current_.empty());
    return has_next || !failed_.empty() || awaits_event(polls_all);
  }
  core::time_point next_health_check() const noexcept {
    return launched_.empty() && open_turn() == nullptr ? core::never : next_health_check_;
  }

 private:
  bool is_full() const;
  bool awaits_event(bool polls_all) const;

  std::deque<task_ptr> queued_;
  std::vector<task_ptr> current_;
  std::deque<task_ptr> launched_;
  std::vector<task_ptr> failed_;  // Each has run, or never will, or is `in_doubt`.
  std::vector<blocked_thread> stuck_;
  core::time_point next_health_check_;
};

}  // namespace convene::nccl
