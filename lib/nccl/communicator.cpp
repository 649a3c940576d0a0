#include "nccl/communicator.hpp"

#include "core/failure.hpp"
#include "core/threads.hpp"

namespace convene::nccl {

using namespace std::chrono_literals;

void communicator::fail(const error& cause, core::time_point report_at) {
  {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = cause;
    report_at_ = std::min(report_at_, report_at);
  }
  delay_exit();
  failed_.store(true);
  wake_lifecycle_.notify();
  device_->wake_launch_thread.notify();
}

void communicator::fail(result code, std::string_view action) {
  // `remote_error` means that a peer has died or aborted. Its report is delayed so that the mesh
  // can say which peer and why, which NCCL cannot.
  fail(nccl->failure(code, action),
       code == remote_error ? core::clock::now() + 1s : core::time_point());
}

error communicator::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

core::time_point communicator::report_at() const {
  const std::lock_guard lock(mutex_);
  return report_at_;
}

void communicator::close() {
  delay_exit();
  closed_.store(true);
  device_->wake_launch_thread.notify();
}

void communicator::delay_exit() {
  const std::lock_guard lock(mutex_);
  const stage present = current_stage();
  if (present != stage::created && present != stage::destroyed) exit_delay_ = core::delay_exit();
}

void communicator::load() {
  core::run_detached("convene-nccl", [self = shared_from_this()] { self->run_lifecycle(); });
  stage created = stage::created;
  stage_.compare_exchange_strong(created, stage::loading);
}

void communicator::init_rank(const unique_id& chosen) {
  id = chosen;
  stage_.store(stage::initialising);
  wake_lifecycle_.notify();
}

bool communicator::begin_launch(const std::function<result(handle)>& calls) {
  const std::lock_guard lock(use_);
  if (handle_ == nullptr || failed()) return false;
  launching_.store(true);
  ++launches_begun_;
  const result code = nccl->as_group([&] { return calls(handle_); });
  if (is_error(code)) fail(code, "launching");
  return true;
}

/// Whatever the calls returned, the kernel is on the stream only once NCCL's state says so.
bool communicator::end_launch() {
  const std::lock_guard lock(use_);
  if (handle_ == nullptr) return false;
  const result state = nccl->state_of(handle_);
  if (state == in_progress) return false;
  if (is_error(state)) fail(state, "launching");
  launching_.store(false);
  if (failed()) {
    wake_lifecycle_.notify();
  } else {
    ++launches_made_;
  }
  return true;
}

void communicator::check_health() {
  const std::unique_lock lock(use_, std::try_to_lock);  // A turn's holder may be inside NCCL.
  // During a launch the state is the launch's outcome, which `end_launch` reports as such.
  if (!lock || handle_ == nullptr || is_launching()) return;
  if (const result state = nccl->state_of(handle_); is_error(state)) fail(state, "NCCL reports");
}

void communicator::retire() {
  retired_.store(true);
  wake_lifecycle_.notify();
}

void communicator::allow_free() {
  delay_exit();
  may_free_.store(true);
  wake_lifecycle_.notify();
}

void communicator::reach(stage next) {
  stage_.store(next);
  device_->wake_launch_thread.notify();
}

template <class Condition>
void communicator::sleep_until(Condition holds, core::time_point deadline) {
  for (wake_lifecycle_.take(); !holds() && core::clock::now() < deadline; wake_lifecycle_.take())
    wake_lifecycle_.wait(deadline);
}

void communicator::run_lifecycle() {
  try {
    prepare();
    sleep_until([this] { return is_over() || current_stage() == stage::initialising; });
    if (!is_over()) initialise();
  } catch (...) {
    fail(core::to_error(std::current_exception()));
  }
  sleep_until([this] { return is_over(); });
  destroy_or_abort();
  if (const handle other = std::atomic_ref(other_).load()) nccl->abort(other);
  if (warming_.joinable()) warming_.join();
  // A task that destroys the communicator is the last to use it, and comes before `retire`.
  sleep_until([this] { return retired() || may_free_.load(); });
  if (stream != nullptr) {
    staging.reset();
    // With several ranks in a process, only the last to abort waits for the kernels to end.
    gpu->api.synchronize(stream);
    gpu->api.destroy_stream(stream);
  }
  const std::lock_guard lock(mutex_);
  reach(stage::destroyed);
  exit_delay_.reset();
}

void communicator::prepare() {
  cuda::gpu& opened = cuda::gpu::open(settings_.device, settings_.cudart_library);
  nccl = &api::load(settings_.nccl_library);
  opened.adopt_thread();
  gpu = &opened;
  static std::once_flag once;
  std::call_once(once, core::renew_exit_handler);
  // CUDA clamps this to its highest priority, so that NCCL's kernels need not queue behind compute.
  constexpr int urgent = -100;
  gpu->check(gpu->api.create_stream(&stream, cuda::non_blocking_stream, urgent),
             "cudaStreamCreate");
  if (const result code = rank_ == 0 ? nccl->make_id(&id) : success; is_error(code))
    return fail(code, "ncclGetUniqueId");
  reach(stage::loaded);
}

void communicator::initialise() {
  init_config config;
  result state = nccl->init(&slot_, size_, id, rank_, &config);
  // NCCL has now started a CUDA runtime of its own. Our exit handler must run before that one's.
  static std::once_flag once;
  std::call_once(once, core::renew_exit_handler);
  handle_ = std::atomic_ref(slot_).load();
  if (await_state(handle_, state, "ncclCommInitRankConfig") && (!queue || become_queue(*queue)))
    reach(stage::ready);
}

/// Replaces the communicator with a blocking one, which launches on its caller's thread. A blocking
/// initialisation could not be aborted, but a split runs in its parent's mode.
bool communicator::become_queue(const warm_up_plan& plan) {
  init_config config{.blocking = 1};
  if (!await_state(handle_, nccl->split(handle_, 0, rank_, &other_, &config), "ncclCommSplit"))
    return false;
  std::swap(handle_, other_);
  warming_ = core::start_thread("convene-warm-up", [this, &plan] {
    warm_up(*this, plan);
    is_warm_.store(true);
    wake_lifecycle_.notify();
  });
  // The warm-up's kernels may be waiting for a peer that has failed in NCCL alone.
  while (!is_over() && !is_warm_.load()) {
    check_health();
    sleep_until([this] { return is_over() || is_warm_.load(); }, core::clock::now() + 10ms);
  }
  if (is_over()) return false;
  ++device_->teardowns;
  nccl->destroy(std::exchange(other_, nullptr));
  --device_->teardowns;
  return true;
}

/// Takes `lock`, which is on `use_`, and returns whether that needed a revoke. A direct call may be
/// stuck behind this communicator's own kernels, or in a connect. An abort would free what that
/// call is using, but a revoke frees nothing.
bool communicator::lock_out_callers(std::unique_lock<std::mutex>& lock) {
  const bool may_revoke = queue && nccl != nullptr && nccl->revoke != nullptr;
  if (may_revoke) {
    const core::time_point give_up = core::clock::now() + 200ms;
    for (; core::clock::now() < give_up; std::this_thread::sleep_for(1ms)) {
      if (lock.try_lock()) return false;
    }
    nccl->revoke(handle_, 0);
  }
  lock.lock();
  return may_revoke;
}

/// Polls `raw` after a non-blocking call that has `returned`. Returns whether the call succeeded
/// before the communicator was over.
bool communicator::await_state(handle raw, result returned, std::string_view action) {
  result state = returned;
  while (!is_error(state) && !is_over()) {
    state = nccl->state_of(raw);
    if (state == success) return true;
    if (state == in_progress) wake_lifecycle_.wait(core::clock::now() + 1ms);
    wake_lifecycle_.take();
  }
  if (is_error(state)) fail(state, action);
  return false;
}

void communicator::destroy_or_abort() {
  // Give a launch in progress time to end. It then gets a completion event, so its tasks need not
  // wait for the abort to return.
  sleep_until([this] { return !is_launching(); }, core::clock::now() + 50ms);
  std::unique_lock lock(use_, std::defer_lock);
  const bool is_revoked = lock_out_callers(lock);
  const handle ending = std::exchange(handle_, nullptr);
  const bool is_settled = !launching_.exchange(false) && current_stage() == stage::ready;
  lock.unlock();
  // After a revoke, an abort would not wait for the graphs, and they would use what it had freed.
  if (ending == nullptr || (is_revoked && has_graphs())) return;
  // ncclCommDestroy would free nothing of a communicator that is not healthy.
  const bool healthy = !failed() && nccl->state_of(ending) == success;
  // Only an abort can interrupt an initialisation or a launch, or is sure to stop a graph's
  // kernels.
  if (healthy || (is_settled && !queue && revoke(ending)))
    sleep_until([this] { return may_free_.load(); });
  ++device_->teardowns;
  device_->wake_launch_thread.notify();
  healthy && !failed() ? nccl->destroy(ending) : nccl->abort(ending);
  --device_->teardowns;
}

/// Stops the communicator's kernels without freeing anything. Returns false if that takes an abort.
bool communicator::revoke(handle raw) {
  if (nccl->revoke == nullptr) return false;
  result state = nccl->revoke(raw, 0);
  for (; state == in_progress; state = nccl->state_of(raw)) std::this_thread::sleep_for(1ms);
  if (state != success) return false;
  // NCCL lowers its abort flag afterwards, so a kernel that it has missed would never end.
  sleep_until([this] { return may_free_.load(); }, core::clock::now() + 1s);
  return may_free_.load() || gpu->api.query_stream(stream) == cuda::success;
}

}  // namespace convene::nccl
