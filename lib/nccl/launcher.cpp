#include "nccl/launcher.hpp"

#include <cstring>
#include <map>

#include "core/failure.hpp"
#include "core/threads.hpp"
#include "nccl/calls.hpp"

namespace convene::nccl {
namespace {

using namespace std::chrono_literals;
using purpose = backends::preparation::purpose;

// NCCL's and CUDA's queues block when they are full, and some of them ignore an abort.
constexpr std::size_t max_launched = 32;
// NCCL's pool holds 2,048 operations for its proxy, and a call takes one for each channel.
constexpr std::size_t max_launched_calls = 64;
constexpr std::size_t max_spare_events = 256;
// Covers the gaps in a steady stream of operations, since waking would cost more than a launch.
constexpr auto spin_for = 200us;

bool is_to_self(const backend::operation& op) noexcept {
  return (op.kind == operation_kind::send || op.kind == operation_kind::recv) && op.peer == op.rank;
}

}  // namespace

std::shared_ptr<launcher> launcher::share(int device) {
  static std::mutex mutex;
  static auto& all = *new std::map<int, std::weak_ptr<launcher>>;
  const std::lock_guard lock(mutex);
  if (auto running = all[device].lock()) return running;
  const auto made = std::make_shared<launcher>();
  core::run_detached("convene-launch", [made] { made->run(); });
  std::shared_ptr<launcher> shared(made.get(), [owner = made](launcher* unused) mutable {
    const auto alive = std::move(owner);
    const std::lock_guard ending(unused->mutex_);
    unused->arrivals_.exit_delay = core::delay_exit();
    unused->rouse();
  });
  all[device] = shared;
  return shared;
}

std::shared_ptr<team> launcher::add_team(const settings& chosen, const void* world, int rank,
                                         int size) {
  auto added = std::make_shared<team>(chosen, world, rank, size, commons_);
  const std::lock_guard lock(mutex_);
  arrivals_.teams.push_back(added);
  rouse();
  return added;
}

void launcher::submit(std::shared_ptr<task> next) {
  {
    const std::lock_guard lock(mutex_);
    arrivals_.tasks.push_back(std::move(next));
  }
  rouse();
}

bool launcher::awaits_producer() {
  std::unique_lock lock(mutex_);
  const task_ptr last = last_launched_.lock();
  lock.unlock();
  return last && last->awaits_producer();
}

void launcher::hurry(std::shared_ptr<team> stuck, bool serves_world) {
  const std::lock_guard lock(mutex_);
  arrivals_.stuck.push_back({std::move(stuck), serves_world, core::clock::now()});
  rouse();
}

void launcher::run() {
  while (!exit_delay_ || !teams_.empty() || !launched_.empty() || !doomed_.empty()) {
    const core::time_point now = core::clock::now();
    bool progress = take_arrivals();
    progress |= begin_next();
    progress |= advance_current();
    progress |= reap();
    check_health(now);
    progress |= retire_teams();
    progress |= finish_doomed(now);
    clear_the_way(now);
    if (progress) {
      last_progress_ = now;
    } else if (const core::time_point next = next_look(now); next <= now) {
      spin_.yield(now);
    } else {
      if (gpu_ != nullptr && next == core::never) gpu_->trim_pool(max_spare_events);
      commons_->launcher.wait(next);
    }
  }
  if (gpu_ != nullptr) gpu_->trim_pool(0);
  exit_delay_.reset();
}

core::time_point launcher::next_look(core::time_point now) const {
  if (now - last_progress_ < spin_for) return now;
  if (!current_.empty() || !doomed_.empty() || awaits_event())
    return now + polling_pause(now - last_progress_);
  return launched_.empty() ? core::never : next_health_check_;
}

bool launcher::take_arrivals() {
  if (!commons_->launcher.take()) return false;
  const std::lock_guard lock(mutex_);
  for (auto& added : arrivals_.teams) teams_.push_back(std::move(added));
  for (task_ptr& t : arrivals_.tasks)
    t->group->retired() ? doomed_.push_back(std::move(t)) : queued_.push_back(std::move(t));
  for (auto& stuck : arrivals_.stuck) stuck_.push_back(std::move(stuck));
  arrivals_.teams.clear();
  arrivals_.tasks.clear();
  arrivals_.stuck.clear();
  if (arrivals_.exit_delay) exit_delay_ = std::move(arrivals_.exit_delay);
  return true;
}

/// Whether the next launch has to wait for an earlier one to end.
bool launcher::is_full() const {
  if (queued_.empty() || launched_.empty()) return false;
  std::size_t calls = queued_.front()->calls();
  for (const task_ptr& t : launched_) calls += t->calls();
  return launched_.size() >= max_launched || calls > max_launched_calls;
}

bool launcher::begin_next() {
  if (!current_.empty() || queued_.empty() || is_full()) return false;
  task& next = *queued_.front();
  const std::size_t parts = is_to_self(next.op) ? 2 : 1;
  if (next.group->failed() || queued_.size() < parts) return false;
  // The second half is missing only if the group has broken, which will fail the team.
  if (parts == 2 && queued_[1]->group != next.group) return false;
  for (std::size_t i = 0; i < parts; ++i) {
    current_.push_back(std::move(queued_.front()));
    queued_.pop_front();
  }
  try {
    next.prepared.is_for == purpose::data ? launch() : begin_setup(next);
  } catch (...) {
    next.group->fail(core::to_error(std::current_exception()));
  }
  return true;
}

void launcher::begin_setup(task& t) {
  if (t.prepared.is_for == purpose::introduction) return t.group->introduce();
  unique_id id;
  std::memcpy(&id, t.op.out.data(), sizeof id);
  t.group->join(id);
}

bool launcher::advance_setup(task& t) {
  const bool introduces = t.prepared.is_for == purpose::introduction;
  if (t.group->now_at() != (introduces ? team::stage::introduced : team::stage::joined))
    return false;
  if (gpu_ == nullptr) {
    t.group->gpu->adopt_thread();
    gpu_ = t.group->gpu;
  }
  if (introduces) std::memcpy(t.op.out.data(), &t.group->id, sizeof(unique_id));
  t.finish({});
  current_.clear();
  return true;
}

void launcher::launch() {
  team& group = *current_.front()->group;
  for (const task_ptr& t : current_) order_input(*t);
  if (!launched_.empty() && launched_.back()->group.get() != &group)
    gpu_->wait_on(group.stream, launched_.back()->event());

  const bool begun = group.begin_launch([&](handle communicator) {
    result code = success;
    for (const task_ptr& t : current_) {
      if (!is_error(code)) code = make_calls(*group.nccl, communicator, group.stream, t->op);
    }
    return code;
  });
  for (const task_ptr& t : current_) t->in_doubt = begun;
}

void launcher::order_input(const task& t) const {
  if (!t.prepared.input) {
    // It was initiated with no call to CUDA.
    if (!t.op.in.empty()) gpu_->require_own(t.op.in.data(), "input");
    if (!t.op.out.empty()) gpu_->require_own(t.op.out.data(), "output");
    for (const auto& piece : t.prepared.pieces) gpu_->require_own(piece.in, "tensor");
  }
  for (cuda_event before : {t.prepared.input.get(), t.op.opts.after}) {
    if (before != nullptr) gpu_->wait_on(t.group->stream, before);
  }
}

bool launcher::advance_current() {
  if (current_.empty()) return false;
  task& first = *current_.front();
  try {
    if (first.prepared.is_for != purpose::data) return advance_setup(first);
    return first.in_doubt && advance_launch(*first.group);
  } catch (...) {
    first.group->fail(core::to_error(std::current_exception()));
    return false;
  }
}

bool launcher::advance_launch(team& group) {
  if (!group.end_launch()) return false;  // An event could still fire before the kernel.
  const cuda::pooled_event done = gpu_->record(group.stream);
  for (const task_ptr& t : current_) {
    t->set_launched(done, launched_.empty() ? nullptr : launched_.back());
    launched_.push_back(t);
  }
  current_.clear();
  const std::lock_guard lock(mutex_);
  last_launched_ = launched_.back();
  return true;
}

/// Whether this thread has to watch an event, which is otherwise left to the loop.
bool launcher::awaits_event() const {
  const bool all = is_full() || polls_for_all();
  return std::ranges::any_of(launched_, [all](const task_ptr& t) {
    return !t->finished() && (all || t->polling == polling_kind::thread || t->group->failed());
  });
}

bool launcher::reap() {
  const std::size_t before = launched_.size();
  const bool watching = awaits_event();
  for (auto it = launched_.begin(); it != launched_.end();) {
    task& t = **it;
    if (!t.finished() && (!watching || !t.has_run())) break;
    const bool done = t.finished() || t.try_succeed();
    const bool doomed = !done && t.group->failed();
    if (doomed) doomed_.push_back(*it);
    it = done || doomed ? launched_.erase(it) : it + 1;
  }
  return launched_.size() < before;
}

}  // namespace convene::nccl
