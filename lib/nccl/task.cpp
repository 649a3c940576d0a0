#include "nccl/task.hpp"

#include <convene/detail/pending_state.hpp>

namespace convene::nccl {

bool task::frees_memory() const noexcept {
  using enum backends::device_action;
  return prepared.action == destroy || (prepared.action == init && comm->queue.has_value());
}

void task::set_launched(cuda::pooled_event event, std::weak_ptr<task> previous) {
  event_ = std::move(event);
  previous_ = std::move(previous);
  in_doubt = false;
  // Notify the `pending` first. Once `launched_` is set the operation can finish, and the
  // `pending`'s executor may be destroyed.
  if (const auto pending = prepared.pending.lock(); pending && !comm->failed()) {
    pending->set_enqueued([gpu = comm->gpu, weak = std::weak_ptr(event_)](cuda_stream consumer) {
      const cuda::gpu::device_guard here(*gpu);
      cuda::require_shared(consumer);
      gpu->require_live(consumer);
      // The task keeps the event until it has fired, so an expired one needs no wait.
      if (const auto done = weak.lock()) gpu->wait_on(consumer, done.get());
    });
  }
  launched_.store(true);
}

bool task::awaits_input() const {
  const std::lock_guard lock(finishing_);
  const cuda_event input = op.opts.after != nullptr ? op.opts.after : prepared.input.get();
  return !finished() && input != nullptr && comm->gpu->is_pending(input);
}

bool task::awaits_producer() const {
  if (finished()) return false;
  const std::shared_ptr<task> previous = previous_.lock();
  return awaits_input() || (previous && previous->awaits_producer());
}

std::size_t task::calls() const noexcept {
  using enum operation_kind;
  const auto ranks = static_cast<std::size_t>(op.size);
  if (op.kind == all_to_all || op.kind == all_to_all_v) return 2 * ranks;
  if (op.kind == all_gather_v || op.kind == gather || op.kind == scatter) return ranks;
  return std::max<std::size_t>(prepared.pieces.size() + prepared.transfers.size(), 1);
}

bool task::has_run() {
  if (mark_.load() != 0) return true;
  const cuda::gpu& gpu = *comm->gpu;
  const cuda::status status = gpu.api.query(event());
  if (status == cuda::not_ready) return false;
  if (status != cuda::success) comm->fail(gpu.outcome(status, "a kernel failed"));
  mark_.store(comm->mark());
  return true;
}

bool task::try_succeed() {
  if (!comm->is_healthy_up_to(mark_.load())) return false;
  finish({});
  return true;
}

void task::finish(const error& outcome) {
  {
    const std::lock_guard lock(finishing_);
    if (!finished_.exchange(true)) --comm->device().unfinished_tasks;
  }
  op.finish(outcome);
}

}  // namespace convene::nccl
