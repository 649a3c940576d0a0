#include "nccl/launch_thread.hpp"

#include <map>

#include "core/failure.hpp"
#include "core/threads.hpp"
#include "nccl/bootstrap.hpp"
#include "nccl/calls.hpp"

namespace convene::nccl {
namespace {

using namespace std::chrono_literals;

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

std::shared_ptr<launch_thread> launch_thread::share(int device) {
  static std::mutex mutex;
  static auto& all = *new std::map<int, std::weak_ptr<launch_thread>>;
  const std::lock_guard lock(mutex);
  if (auto running = all[device].lock()) return running;
  const auto made = std::make_shared<launch_thread>();
  core::run_detached("convene-launch", [made] { made->run(); });
  std::shared_ptr<launch_thread> shared(made.get(), [owner = made](launch_thread* unused) mutable {
    const auto alive = std::move(owner);
    const std::lock_guard ending(unused->mutex_);
    unused->submissions_.exit_delay = core::delay_exit();
    unused->wake();
  });
  all[device] = shared;
  return shared;
}

std::shared_ptr<communicator> launch_thread::add_communicator(const settings& chosen,
                                                              const void* world, int rank,
                                                              int size) {
  auto added = std::make_shared<communicator>(chosen, world, rank, size, device_);
  const std::lock_guard lock(mutex_);
  submissions_.comms.push_back(added);
  wake();
  return added;
}

void launch_thread::submit(std::shared_ptr<task> next) {
  {
    const std::lock_guard lock(mutex_);
    submissions_.tasks.push_back(std::move(next));
  }
  wake();
}

bool launch_thread::awaits_producer() {
  std::unique_lock lock(mutex_);
  const task_ptr last = last_launched_.lock();
  lock.unlock();
  return last && last->awaits_producer();
}

void launch_thread::abort_blockers_later(std::shared_ptr<communicator> stuck, bool serves_world) {
  const std::lock_guard lock(mutex_);
  submissions_.stuck.push_back({std::move(stuck), serves_world, core::clock::now()});
  wake();
}

void launch_thread::run() {
  while (!exit_delay_ || !comms_.empty() || !launched_.empty() || !failed_.empty()) {
    const core::time_point now = core::clock::now();
    bool progress = take_submissions();
    progress |= begin_next();
    progress |= advance_current();
    progress |= reap();
    check_health(now);
    progress |= retire_communicators();
    progress |= finish_failed(now);
    abort_blockers(now);
    if (progress) {
      last_progress_ = now;
    } else if (const core::time_point next = next_poll(now); next <= now) {
      spin_.yield(now);
    } else {
      if (gpu_ != nullptr && next == core::never) gpu_->trim_pool(max_spare_events);
      device_->wake_launch_thread.wait(next);
    }
  }
  if (gpu_ != nullptr) gpu_->trim_pool(0);
  exit_delay_.reset();
}

core::time_point launch_thread::next_poll(core::time_point now) const {
  if (now - last_progress_ < spin_for) return now;
  if (!current_.empty() || !failed_.empty() || awaits_event())
    return now + polling_pause(now - last_progress_);
  return launched_.empty() ? core::never : next_health_check_;
}

bool launch_thread::take_submissions() {
  if (!device_->wake_launch_thread.take()) return false;
  const std::lock_guard lock(mutex_);
  for (auto& added : submissions_.comms) comms_.push_back(std::move(added));
  for (task_ptr& t : submissions_.tasks)
    t->comm->retired() ? failed_.push_back(std::move(t)) : queued_.push_back(std::move(t));
  for (auto& stuck : submissions_.stuck) stuck_.push_back(std::move(stuck));
  submissions_.comms.clear();
  submissions_.tasks.clear();
  submissions_.stuck.clear();
  if (submissions_.exit_delay) exit_delay_ = std::move(submissions_.exit_delay);
  return true;
}

/// Whether the next launch has to wait for an earlier one to end.
bool launch_thread::is_full() const {
  if (queued_.empty() || launched_.empty()) return false;
  std::size_t calls = queued_.front()->calls();
  for (const task_ptr& t : launched_) calls += t->calls();
  return launched_.size() >= max_launched || calls > max_launched_calls;
}

bool launch_thread::begin_next() {
  if (!current_.empty() || queued_.empty() || is_full()) return false;
  task& next = *queued_.front();
  const std::size_t parts = is_to_self(next.op) ? 2 : 1;
  if (next.comm->failed() || queued_.size() < parts) return false;
  // A send to oneself lacks its receive only if the group is broken, which fails the communicator.
  if (parts == 2 && queued_[1]->comm != next.comm) return false;
  for (std::size_t i = 0; i < parts; ++i) {
    current_.push_back(std::move(queued_.front()));
    queued_.pop_front();
  }
  try {
    next.prepared.is_setup() ? begin_bootstrap_step(next) : launch();
  } catch (...) {
    next.comm->fail(core::to_error(std::current_exception()));
  }
  return true;
}

bool launch_thread::advance_setup(task& t) {
  if (!poll_bootstrap_step(t)) return false;
  if (gpu_ == nullptr) {
    t.comm->gpu->adopt_thread();
    gpu_ = t.comm->gpu;
  }
  t.finish({});
  current_.clear();
  return true;
}

void launch_thread::launch() {
  communicator& comm = *current_.front()->comm;
  for (const task_ptr& t : current_) order_input(*t);
  if (!launched_.empty() && launched_.back()->comm.get() != &comm)
    gpu_->wait_on(comm.stream, launched_.back()->event());

  const bool begun = comm.begin_launch([&](handle raw) {
    result code = success;
    for (const task_ptr& t : current_) {
      if (!is_error(code)) code = make_calls(*comm.nccl, raw, comm.stream, t->op);
    }
    return code;
  });
  for (const task_ptr& t : current_) t->in_doubt = begun;
}

void launch_thread::order_input(const task& t) const {
  if (!t.prepared.input) {
    // The operation was initiated with no call to CUDA, so its pointers are still unchecked.
    if (!t.op.in.empty()) gpu_->require_own(t.op.in.data(), "input");
    if (!t.op.out.empty()) gpu_->require_own(t.op.out.data(), "output");
    for (const auto& piece : t.prepared.pieces) gpu_->require_own(piece.in, "tensor");
  }
  for (cuda_event before : {t.prepared.input.get(), t.op.opts.after}) {
    if (before != nullptr) gpu_->wait_on(t.comm->stream, before);
  }
}

bool launch_thread::advance_current() {
  if (current_.empty()) return false;
  task& first = *current_.front();
  try {
    if (first.prepared.is_setup()) return advance_setup(first);
    return first.in_doubt && advance_launch(*first.comm);
  } catch (...) {
    first.comm->fail(core::to_error(std::current_exception()));
    return false;
  }
}

bool launch_thread::advance_launch(communicator& comm) {
  if (!comm.end_launch()) return false;  // An event could still fire before the kernel.
  const cuda::pooled_event done = gpu_->record(comm.stream);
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
bool launch_thread::awaits_event() const {
  const bool all = is_full() || polls_for_all();
  return std::ranges::any_of(launched_, [all](const task_ptr& t) {
    return !t->finished() && (all || t->polling == polling_kind::thread || t->comm->failed());
  });
}

bool launch_thread::reap() {
  const std::size_t before = launched_.size();
  const bool watching = awaits_event();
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

}  // namespace convene::nccl
