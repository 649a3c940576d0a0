#include "nccl/task.hpp"

#include <convene/detail/pending_state.hpp>

namespace convene::nccl {

void task::set_launched(cuda::pooled_event event) {
  event_ = std::move(event);
  in_doubt = false;
  // First, since its executor may go as soon as the operation can finish.
  if (const auto eager = prepared.eager.lock(); eager && !group->failed()) {
    eager->set_enqueued([gpu = group->gpu, weak = std::weak_ptr(event_)](cuda_stream consumer) {
      const cuda::gpu::visit here(*gpu);
      gpu->require_live(consumer);
      // It is kept until it has fired.
      if (const auto done = weak.lock())
        gpu->check(gpu->api.wait_for_event(consumer, done.get(), 0), "cudaStreamWaitEvent");
    });
  }
  launched_.store(true);
}

bool task::is_on_gpu() const {
  const cuda::gpu& gpu = *group->gpu;
  const cuda::status status = gpu.api.query(event());
  if (status == cuda::not_ready) return true;
  if (status != cuda::success) group->fail(gpu.outcome(status, "a kernel failed"));
  return false;
}

bool task::try_succeed() {
  if (finished()) return true;
  if (!launched()) return false;
  if (launches_when_fired_.load() == 0) {
    if (is_on_gpu()) return false;
    launches_when_fired_.store(group->launches_begun.load());
  }
  // An aborted kernel's event fires like any other, so this must be asked after the event. NCCL
  // also aborts by itself when a later launch fails, which we learn only at the end of that launch.
  if (group->launches_made.load() < launches_when_fired_.load() || group->failed()) return false;
  finish({});
  return true;
}

void task::finish(const error& outcome) {
  finished_.store(true);
  op.finish(outcome);
}

}  // namespace convene::nccl
