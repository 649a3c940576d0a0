#include "nccl/launch_thread.hpp"

#include <map>

#include "core/failure.hpp"
#include "core/threads.hpp"
#include "nccl/bootstrap.hpp"
#include "nccl/calls.hpp"

namespace convene::nccl {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_spare_events = 256;
// The thread spins through the gaps between operations, since waking it costs more than a launch.
constexpr auto spin_for = 200us;
// Memory whose freeing has no place in the GPU's order is freed once the GPU has been idle so long.
constexpr auto idle_before_freeing = 10ms;

}  // namespace

std::shared_ptr<launch_thread> launch_thread::share(int device) {
  static std::mutex mutex;
  static auto& all = *new std::map<int, std::weak_ptr<launch_thread>>;
  const std::lock_guard lock(mutex);
  if (auto running = all[device].lock()) return running;
  const auto made = std::make_shared<launch_thread>();
  core::run_detached("convene-launch", [made] { made->run(); });
  // The thread owns the object. Callers get a separate pointer, whose deleter tells it to stop.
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

void launch_thread::submit(const task_ptr& next) {
  std::unique_lock lock(mutex_);
  submissions_.tasks.push_back(next);
  const bool is_first = device_->unfinished_tasks++ == 0 && hold_.expired();
  lock.unlock();
  wake();
  if (is_first && next->as_turn() != nullptr && !next->comm->failed()) next->grant();
}

bool launch_thread::awaits_producer() {
  std::unique_lock lock(mutex_);
  const task_ptr last = last_launched_.lock();
  const std::array unlaunched{strided_tasks_[0].lock(), strided_tasks_[1].lock()};
  lock.unlock();
  return (last && last->awaits_producer()) ||
         std::ranges::any_of(unlaunched, [](const task_ptr& t) { return t && t->awaits_input(); });
}

void launch_thread::abort_blockers_later(std::shared_ptr<communicator> stuck, bool serves_world) {
  const std::lock_guard lock(mutex_);
  submissions_.stuck.push_back({std::move(stuck), serves_world, core::clock::now()});
  wake();
}

void launch_thread::run() {
  while (!exit_delay_ || !comms_.empty() || !unfreed_.empty() || tasks_.has_unfinished()) {
    const core::time_point now = core::clock::now();
    bool progress = take_submissions();
    progress |= begin_next();
    progress |= advance_current();
    progress |= tasks_.reap(polls_for_all());
    tasks_.check_health(now);
    progress |= retire_communicators();
    progress |= tasks_.finish_failed(now);
    tasks_.abort_blockers(now);
    if (!progress && now >= time_to_free()) {
      free_retired();
      continue;  // That may have been the last of the work, and then nothing would end a wait.
    }
    if (progress) {
      last_progress_ = now;
    } else if (const core::time_point next = next_poll(now); next <= now) {
      spin_.yield(now);
    } else {
      if (gpu_ != nullptr && next == core::never) gpu_->trim_events(max_spare_events);
      device_->wake_launch_thread.wait(next);
    }
  }
  if (gpu_ != nullptr) gpu_->trim_events(0);
  exit_delay_.reset();
}

core::time_point launch_thread::next_poll(core::time_point now) const {
  if (now - last_progress_ < spin_for) return now;
  if (tasks_.needs_polling(polls_for_all())) return now + polling_pause(now - last_progress_);
  return std::min(tasks_.next_health_check(), time_to_free());
}

core::time_point launch_thread::time_to_free() const {
  if (unfreed_.empty() || !tasks_.is_idle()) return core::never;
  return exit_delay_ ? last_progress_ : last_progress_ + idle_before_freeing;
}

void launch_thread::free_retired() {
  for (const auto& comm : std::exchange(unfreed_, {})) comm->allow_free();
}

bool launch_thread::take_submissions() {
  if (!device_->wake_launch_thread.take()) return false;
  const std::lock_guard lock(mutex_);
  for (auto& added : submissions_.comms) comms_.push_back(std::move(added));
  for (task_ptr& t : submissions_.tasks) tasks_.add(std::move(t));
  for (blocked_thread& blocked : submissions_.stuck) tasks_.add(std::move(blocked));
  submissions_.comms.clear();
  submissions_.tasks.clear();
  submissions_.stuck.clear();
  if (submissions_.exit_delay) exit_delay_ = std::move(submissions_.exit_delay);
  return true;
}

bool launch_thread::begin_next() {
  // Only this thread writes `hold_`, so it needs no lock to read it.
  if (!hold_.expired() || !tasks_.take_next()) return false;
  task& next = *tasks_.current().front();
  if (next.as_turn() != nullptr) {
    next.grant();
    return true;
  }
  // A new communicator may need the memory of an old one, and stops the GPU's other work anyway.
  if (next.prepared.is_setup()) free_retired();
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
  if (t.frees_memory()) {
    const std::lock_guard lock(mutex_);
    hold_ = t.prepared.hold;
  }
  tasks_.finish_current();
  return true;
}

bool launch_thread::advance_turn(const task& t) {
  if (!t.as_turn()->has_ended() || t.comm->failed()) return false;
  const cuda::pooled_event done = t.as_turn()->take_event();
  done ? mark_launched(done) : tasks_.finish_current();
  return true;
}

void launch_thread::launch() {
  communicator& comm = *tasks_.current().front()->comm;
  for (const task_ptr& t : tasks_.current()) order_input(*t);
  // Each communicator has its own stream, so only an event orders their kernels.
  if (const task_ptr last = tasks_.last_launched(); last && last->comm.get() != &comm)
    gpu_->wait_on(comm.stream, last->event());

  if (std::ranges::any_of(tasks_.current(), &task::is_strided)) {
    for (const task_ptr& t : tasks_.current()) t->in_doubt = true;  // The copies use the buffers.
    {
      const std::lock_guard lock(mutex_);
      strided_tasks_ = {tasks_.current().front(), tasks_.current().back()};
    }
    strided_.emplace(comm, tasks_.current());
    comm.begin_launch([this](handle raw) { return strided_->make_calls(raw); });
    return;
  }
  const bool begun = comm.begin_launch([&](handle raw) {
    result code = success;
    for (const task_ptr& t : tasks_.current()) {
      if (!is_error(code)) code = make_calls(*comm.nccl, raw, comm.stream, t->op, t->prepared);
    }
    return code;
  });
  for (const task_ptr& t : tasks_.current()) t->in_doubt = begun;
}

/// Makes the communicator's stream wait until the task's input is ready.
void launch_thread::order_input(const task& t) const {
  if (!t.prepared.input) {
    // The operation was initiated with no call to CUDA, so its pointers are still unchecked.
    if (!t.op.in.empty()) gpu_->require_own(t.op.in.data(), "input");
    if (!t.op.out.empty()) gpu_->require_own(t.op.out.data(), "output");
    for (const auto& piece : t.prepared.pieces) gpu_->require_own(piece.in, "tensor");
    for (const auto& each : t.prepared.transfers) gpu_->require_own(each.data, "tensor");
  }
  for (cuda_event before : {t.prepared.input.get(), t.op.opts.after}) {
    if (before != nullptr) gpu_->wait_on(t.comm->stream, before);
  }
}

bool launch_thread::advance_current() {
  if (tasks_.current().empty()) return false;
  task& first = *tasks_.current().front();
  try {
    if (first.prepared.is_setup()) return advance_setup(first);
    if (first.as_turn() != nullptr) return advance_turn(first);
    return first.in_doubt && advance_launch(*first.comm);
  } catch (...) {
    first.comm->fail(core::to_error(std::current_exception()));
    return false;
  }
}

bool launch_thread::advance_launch(communicator& comm) {
  // An event that was recorded before this could precede the kernel.
  if (!(strided_ ? strided_->advance() : comm.end_launch())) return false;
  strided_.reset();
  mark_launched(gpu_->record(comm.stream));
  return true;
}

void launch_thread::mark_launched(const cuda::pooled_event& done) {
  tasks_.mark_launched(done);
  const std::lock_guard lock(mutex_);
  last_launched_ = tasks_.last_launched();
}

bool launch_thread::retire_communicators() {
  const auto retire = [this](const std::shared_ptr<communicator>& comm) {
    if ((!comm->failed() && !comm->closed()) || comm->is_launching()) return false;
    if (strided_ && strided_->is_on(*comm)) {
      // With no event, its tasks would wait for the communicator to be freed, and so for an idle
      // GPU.
      if (strided_->has_kernel()) return false;
      strided_.reset();
    }
    tasks_.fail_tasks(*comm);
    comm->retire();
    unfreed_.push_back(comm);
    return true;
  };
  return std::erase_if(comms_, retire) > 0;
}

}  // namespace convene::nccl
