// The launcher's handling of teams that have failed or closed.

#include "nccl/launcher.hpp"

namespace convene::nccl {

using namespace std::chrono_literals;

/// A kernel whose connection has failed goes on spinning, so its event tells nothing.
void launcher::check_health(core::time_point now) {
  if (now < next_health_check_) return;
  next_health_check_ = now + 10ms;
  const team* previous = nullptr;
  for (const task_ptr& t : launched_) {
    team& group = *t->group;
    if (t->finished() || group.failed() || std::exchange(previous, &group) == &group) continue;
    if (const result state = group.nccl->state_of(group.communicator); is_error(state))
      group.fail(state, "NCCL reports");
  }
}

bool launcher::retire_teams(core::time_point now) {
  return std::erase_if(teams_, [&](const std::shared_ptr<team>& group) {
           if (!group->failed() && !group->closed()) return false;
           // A launch that ends gets an event, which does not depend on the abort returning.
           const bool launching =
               !current_.empty() && current_.front()->group == group && current_.front()->in_doubt;
           if (launching && now - current_since_ < 50ms) return false;
           doom_tasks(*group);
           group->retire();
           return true;
         }) > 0;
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
  return std::erase_if(doomed_, [now](const task_ptr& t) {
           if (now < t->group->report_at()) return false;
           if (t->in_doubt && t->group->now_at() != team::stage::gone) return false;
           t->finish(t->group->failure());
           return true;
         }) > 0;
}

/// The kernels that are ahead of a stuck team's may be waiting for the very thread that is blocked.
void launcher::clear_the_way(core::time_point now) {
  std::erase_if(stuck_, [&](const auto& entry) {
    const auto is_stuck = [&](const task_ptr& t) { return t->group == entry.first; };
    const bool interrupted = std::ranges::any_of(doomed_, is_stuck) ||  //
                             std::ranges::any_of(current_, is_stuck);
    if (!interrupted && std::ranges::none_of(launched_, is_stuck)) return true;
    if (now - entry.second < 3s) return false;
    // The abort of an interrupted launch waits for the whole GPU.
    const auto end = interrupted
                         ? launched_.end()
                         : std::find_if(launched_.rbegin(), launched_.rend(), is_stuck).base();
    for (auto it = launched_.begin(); it != end; ++it) {
      if ((*it)->finished() || !(*it)->is_on_gpu()) continue;
      (*it)->group->fail(
          error(errc::aborted, "its kernel held up a dropped operation of another group for 3 s"));
    }
    return true;
  });
}

}  // namespace convene::nccl
