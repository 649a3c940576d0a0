// The launcher's handling of teams that have failed or closed.

#include "nccl/launcher.hpp"

namespace convene::nccl {

using namespace std::chrono_literals;

void launcher::check_health(core::time_point now) {
  if (now < next_health_check_) return;
  next_health_check_ = now + 10ms;
  const team* previous = nullptr;
  for (const task_ptr& t : launched_) {
    team* group = t->group.get();
    if (!t->finished() && std::exchange(previous, group) != group) group->check_health();
  }
}

bool launcher::retire_teams() {
  const auto retire = [this](const std::shared_ptr<team>& group) {
    if ((!group->failed() && !group->closed()) || group->is_launching()) return false;
    doom_tasks(*group);
    group->retire();
    return true;
  };
  return std::erase_if(teams_, retire) > 0;
}

void launcher::doom_tasks(const team& failed) {
  const auto take = [&](const task_ptr& t) {
    if (t->group.get() == &failed) doomed_.push_back(t);
    return t->group.get() == &failed;
  };
  std::erase_if(current_, take);
  std::erase_if(queued_, take);
}

bool launcher::finish_doomed(core::time_point now) {
  const auto finish = [now](const task_ptr& t) {
    if (now < t->group->report_at()) return false;
    if (t->in_doubt && t->group->now_at() != team::stage::gone) return false;
    t->finish(t->group->failure());
    return true;
  };
  return std::erase_if(doomed_, finish) > 0;
}

/// The kernels that are ahead of a stuck team's may be waiting for a peer, and that for the very
/// thread that is blocked. Those that cannot be are left alone.
void launcher::clear_the_way(core::time_point now) {
  if (stuck_.empty()) return;
  const auto running = std::ranges::find_if(
      launched_, [](const task_ptr& t) { return !t->finished() && !t->has_run(); });
  if (running != launched_.end() && (*running)->awaits_producer()) {
    for (blocked_thread& entry : stuck_) entry.since = now;
  }
  std::erase_if(stuck_, [&](const blocked_thread& entry) {
    const auto is_stuck = [&](const task_ptr& t) { return t->group == entry.stuck; };
    const bool interrupted =
        std::ranges::any_of(doomed_, is_stuck) || std::ranges::any_of(current_, is_stuck);
    if (!interrupted && std::ranges::none_of(launched_, is_stuck)) return true;
    if (now - entry.since < 3s) return false;
    // The abort of an interrupted launch waits for the whole GPU.
    const auto end = interrupted
                         ? launched_.end()
                         : std::find_if(launched_.rbegin(), launched_.rend(), is_stuck).base();
    for (auto it = launched_.begin(); it != end; ++it) {
      if ((*it)->finished() || (*it)->has_run()) continue;
      if (entry.serves_world && (*it)->group->world == entry.stuck->world) continue;
      (*it)->group->fail(
          error(errc::aborted, "its kernel held up a dropped operation of another group for 3 s"));
    }
    return true;
  });
}

}  // namespace convene::nccl
