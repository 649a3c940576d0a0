// The launch thread's handling of communicators that have failed or closed.

#include "nccl/launch_thread.hpp"

namespace convene::nccl {

using namespace std::chrono_literals;

void launch_thread::check_health(core::time_point now) {
  if (now < next_health_check_) return;
  next_health_check_ = now + 10ms;
  const communicator* previous = nullptr;
  for (const task_ptr& t : launched_) {
    communicator* comm = t->comm.get();
    if (!t->finished() && std::exchange(previous, comm) != comm) comm->check_health();
  }
}

bool launch_thread::retire_communicators() {
  const auto retire = [this](const std::shared_ptr<communicator>& comm) {
    if ((!comm->failed() && !comm->closed()) || comm->is_launching()) return false;
    fail_tasks(*comm);
    comm->retire();
    return true;
  };
  return std::erase_if(comms_, retire) > 0;
}

void launch_thread::fail_tasks(const communicator& failed) {
  const auto take = [&](const task_ptr& t) {
    if (t->comm.get() == &failed) failed_.push_back(t);
    return t->comm.get() == &failed;
  };
  std::erase_if(current_, take);
  std::erase_if(queued_, take);
}

bool launch_thread::finish_failed(core::time_point now) {
  const auto finish = [now](const task_ptr& t) {
    if (now < t->comm->report_at()) return false;
    if (t->in_doubt && t->comm->current_stage() != communicator::stage::destroyed) return false;
    t->finish(t->comm->failure());
    return true;
  };
  return std::erase_if(failed_, finish) > 0;
}

/// A kernel that is ahead of a stuck communicator's may be waiting for a peer, and that peer for
/// the very thread that is blocked. Such kernels are aborted after 3 s; the others are left alone.
void launch_thread::abort_blockers(core::time_point now) {
  if (stuck_.empty()) return;
  const auto running = std::ranges::find_if(
      launched_, [](const task_ptr& t) { return !t->finished() && !t->has_run(); });
  if (running != launched_.end() && (*running)->awaits_producer()) {
    for (blocked_thread& entry : stuck_) entry.since = now;
  }
  std::erase_if(stuck_, [&](const blocked_thread& entry) {
    const auto is_stuck = [&](const task_ptr& t) { return t->comm == entry.stuck; };
    const bool mid_launch =
        std::ranges::any_of(failed_, is_stuck) || std::ranges::any_of(current_, is_stuck);
    if (!mid_launch && std::ranges::none_of(launched_, is_stuck)) return true;
    if (now - entry.since < 3s) return false;
    // An abort in the middle of a launch waits for the whole GPU.
    const auto end = mid_launch
                         ? launched_.end()
                         : std::find_if(launched_.rbegin(), launched_.rend(), is_stuck).base();
    for (auto it = launched_.begin(); it != end; ++it) {
      if ((*it)->finished() || (*it)->has_run()) continue;
      if (entry.serves_world && (*it)->comm->world == entry.stuck->world) continue;
      (*it)->comm->fail(
          error(errc::aborted, "its kernel held up a dropped operation of another group for 3 s"));
    }
    return true;
  });
}

}  // namespace convene::nccl
