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
      cuda::require_shared(consumer);
      gpu->require_live(consumer);
      // It is kept until it has fired.
      if (const auto done = weak.lock()) gpu->wait_on(consumer, done.get());
    });
  }
  launched_.store(true);
}

bool task::has_run() {
  if (mark_.load() != 0) return true;
  const cuda::gpu& gpu = *group->gpu;
  const cuda::status status = gpu.api.query(event());
  if (status == cuda::not_ready) return false;
  if (status != cuda::success) group->fail(gpu.outcome(status, "a kernel failed"));
  mark_.store(group->mark());
  return true;
}

bool task::try_succeed() {
  if (!group->is_sound_up_to(mark_.load())) return false;
  finish({});
  return true;
}

void task::finish(const error& outcome) {
  finished_.store(true);
  op.finish(outcome);
}

}  // namespace convene::nccl
