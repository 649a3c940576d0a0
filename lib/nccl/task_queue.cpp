#include "nccl/task_queue.hpp"

#include <algorithm>

namespace convene::nccl {
namespace {

using namespace std::chrono_literals;

// NCCL's and CUDA's queues block when they are full, and some of them ignore an abort.
constexpr std::size_t max_launched = 32;
// NCCL's pool holds 2,048 operations for its proxy, and a call takes one for each channel.
constexpr std::size_t max_launched_calls = 64;
// The engine's own timeout can name the ranks that a turn waits for, so it gets a head start.
constexpr auto overdue_after = 200ms;

bool is_to_self(const backend::operation& op) noexcept {
  return (op.kind == operation_kind::send || op.kind == operation_kind::recv) && op.peer == op.rank;
}

}  // namespace

/// Whether the next launch has to wait for an earlier one to end.
bool task_queue::is_full() const {
  if (queued_.empty() || launched_.empty()) return false;
  if (queued_.front()->frees_memory()) return true;
  // The copies of a strided task may fill CUDA's queue, which blocks, so it runs alone.
  const bool is_pair = is_to_self(queued_.front()->op) && queued_.size() > 1;
  if (queued_.front()->is_strided || (is_pair && queued_[1]->is_strided)) return true;
  // A turn's stream is not made to wait, since that would not cover another library's streams. One
  // earlier turn on that stream may be running, so that the host can prepare a step ahead.
  if (const turn* next = queued_.front()->as_turn()) {
    const turn* const earlier = launched_.front()->as_turn();
    return launched_.size() > 1 || earlier == nullptr || earlier->stream != next->stream;
  }
  std::size_t calls = queued_.front()->calls();
  for (const task_ptr& t : launched_) calls += t->calls();
  return launched_.size() >= max_launched || calls > max_launched_calls;
}

bool task_queue::take_next() {
  if (!current_.empty() || queued_.empty() || is_full()) return false;
  const task& next = *queued_.front();
  const std::size_t parts = is_to_self(next.op) ? 2 : 1;
  if (next.comm->failed() || queued_.size() < parts) return false;
  // A send to oneself lacks its receive only if the group is broken, which fails the communicator.
  if (parts == 2 && queued_[1]->comm != next.comm) return false;
  for (std::size_t i = 0; i < parts; ++i) {
    current_.push_back(std::move(queued_.front()));
    queued_.pop_front();
  }
  return true;
}

bool task_queue::is_idle() const noexcept {
  return queued_.empty() && current_.empty() &&
         std::ranges::all_of(launched_, [](const task_ptr& t) { return t->finished(); });
}

void task_queue::finish_current() {
  current_.front()->finish({});
  current_.clear();
}

void task_queue::mark_launched(const cuda::pooled_event& done) {
  for (const task_ptr& t : current_) {
    t->set_launched(done, last_launched());
    launched_.push_back(t);
  }
  current_.clear();
}

/// Whether the launch thread itself has to poll the completion events.
bool task_queue::awaits_event(bool polls_all) const {
  const bool all = is_full() || polls_all;
  return std::ranges::any_of(launched_, [all](const task_ptr& t) {
    return !t->finished() && (all || t->polling == polling_kind::thread || t->comm->failed());
  });
}

bool task_queue::reap(bool polls_all) {
  const std::size_t before = launched_.size();
  const bool watching = awaits_event(polls_all);
  for (auto it = launched_.begin(); it != launched_.end();) {
    task& t = **it;
    if (!t.finished() && (!watching || !t.has_run())) break;
    const bool done = t.finished() || t.try_succeed();
    const bool failed = !done && t.comm->failed();
    if (failed) failed_.push_back(*it);
    it = done || failed ? launched_.erase(it) : it + 1;
  }
  return launched_.size() < before;
}

void task_queue::check_health(core::time_point now) {
  if (now < next_health_check_) return;
  next_health_check_ = now + 10ms;
  const communicator* previous = nullptr;
  const auto check = [&](task& t) {
    if (t.finished()) return;
    if (std::exchange(previous, t.comm.get()) != t.comm.get()) t.comm->check_health();
    if (t.as_turn() == nullptr || now - overdue_after < t.as_turn()->deadline) return;
    if (!t.launched() || !t.has_run())
      t.comm->fail(error(errc::timed_out, "a turn had not run by its timeout"));
  };
  for (const task_ptr& t : launched_) check(*t);
  if (task* const open = open_turn()) check(*open);
  for (const task_ptr& t : current_) {
    if (t->is_strided) check(*t);
  }
}

void task_queue::fail_tasks(const communicator& failed) {
  const auto take = [&](const task_ptr& t) {
    if (t->comm.get() == &failed) failed_.push_back(t);
    return t->comm.get() == &failed;
  };
  std::erase_if(current_, take);
  std::erase_if(queued_, take);
  if (failed.queue && failed.failed()) std::erase_if(launched_, take);
}

bool task_queue::finish_failed(core::time_point now) {
  const auto finish = [now](const task_ptr& t) {
    if (now < t->comm->report_at()) return false;
    if (t->in_doubt && t->comm->current_stage() != communicator::stage::destroyed) return false;
    t->finish(t->comm->failure());
    return true;
  };
  return std::erase_if(failed_, finish) > 0;
}

void task_queue::abort_blockers(core::time_point now) {
  if (stuck_.empty()) return;
  // The 3 s start again whenever the oldest unfinished kernel waits for the user's own GPU work.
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
