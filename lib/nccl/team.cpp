#include "nccl/team.hpp"

#include "core/failure.hpp"
#include "core/threads.hpp"

namespace convene::nccl {

using namespace std::chrono_literals;

void team::fail(const error& cause, core::time_point report_at) {
  {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = cause;
    report_at_ = std::min(report_at_, report_at);
  }
  failed_.store(true);
  launcher_->ring();
}

void team::fail(result code, std::string_view action) {
  // A peer has died or aborted. The mesh will say which and why, and NCCL cannot.
  fail(nccl->failure(code, action),
       code == remote_error ? core::clock::now() + 1s : core::time_point());
}

error team::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

core::time_point team::report_at() const {
  const std::lock_guard lock(mutex_);
  return report_at_;
}

void team::close() {
  exit_delay_ = core::delay_exit();
  closed_.store(true);
  launcher_->ring();
}

void team::introduce() {
  core::run_detached("convene-nccl", [self = shared_from_this()] { self->keep(); });
  stage unborn = stage::unborn;
  stage_.compare_exchange_strong(unborn, stage::introducing);
}

void team::join(const unique_id& chosen) {
  id = chosen;
  stage_.store(stage::joining);
  keeper_.ring();
}

void team::retire() {
  retired_.store(true);
  keeper_.ring();
}

void team::reach(stage next) {
  stage_.store(next);
  launcher_->ring();
}

template <class Condition>
void team::sleep_until(Condition holds) {
  for (keeper_.take(); !holds(); keeper_.take()) keeper_.wait();
}

void team::keep() {
  try {
    prepare();
    sleep_until([this] { return retired() || now_at() == stage::joining; });
    if (!retired()) initialise();
  } catch (...) {
    fail(core::to_error(std::current_exception()));
  }
  sleep_until([this] { return retired(); });
  dispose();
  reach(stage::gone);
}

void team::prepare() {
  cuda::gpu& opened = cuda::gpu::open(settings_.device, settings_.cudart_library);
  nccl = &api::load(settings_.nccl_library);
  opened.adopt_thread();
  gpu = &opened;
  static std::once_flag once;
  std::call_once(once, core::renew_exit_handler);
  // CUDA takes this for its highest priority, with which a transfer need not queue behind compute.
  constexpr int urgent = -100;
  gpu->check(gpu->api.create_stream(&stream, cuda::non_blocking_stream, urgent),
             "cudaStreamCreate");
  if (const result code = rank_ == 0 ? nccl->make_id(&id) : success; is_error(code))
    return fail(code, "ncclGetUniqueId");
  reach(stage::introduced);
}

void team::initialise() {
  init_config config;
  result state = nccl->init(&communicator, size_, id, rank_, &config);
  static std::once_flag once;  // NCCL has now started a CUDA runtime of its own.
  std::call_once(once, core::renew_exit_handler);
  while (!is_error(state) && !retired()) {
    state = nccl->state_of(communicator);
    if (state == success) return reach(stage::joined);
    if (state == in_progress) keeper_.wait(core::clock::now() + 1ms);
    keeper_.take();
  }
  if (is_error(state)) fail(state, "ncclCommInitRankConfig");
}

void team::dispose() {
  if (communicator != nullptr) {
    // Destroying one that is not healthy would free nothing.
    const bool healthy = !failed() && nccl->state_of(communicator) == success;
    healthy ? nccl->destroy(communicator) : nccl->abort(communicator);
  }
  if (stream == nullptr) return;
  gpu->api.synchronize(stream);  // With several ranks in a process, only the last abort waits.
  gpu->api.destroy_stream(stream);
}

}  // namespace convene::nccl
