#include "nccl/turn.hpp"

#include "core/failure.hpp"
#include "nccl/calls.hpp"

namespace convene::nccl {

void turn::call(const backend::operation& op) {
  // For one rank NCCL makes a plain copy, and would take the default stream of the current device.
  std::optional<cuda::gpu::device_guard> here;
  if (stream == nullptr && comm_->size() == 1) here.emplace(*comm_->gpu);
  const api& nccl = *comm_->nccl;
  comm_->call_directly([&](handle raw) {
    const auto calls = [&] { return make_calls(nccl, raw, stream, op); };
    return op.kind == operation_kind::all_to_all ? nccl.as_group(calls) : calls();
  });
}

void turn::call(std::span<const batch::entry> entries) {
  const api& nccl = *comm_->nccl;
  comm_->call_directly([&](handle raw) {
    return nccl.as_group([&] { return make_calls(nccl, raw, stream, entries); });
  });
}

/// This is no call of NCCL's, so an abort may overlap it.
void turn::launch(cuda_graph_exec graph) {
  if (comm_->failed()) return;
  const cuda::gpu& gpu = *comm_->gpu;
  const cuda::gpu::device_guard here(gpu);
  if (const error e = gpu.outcome(gpu.api.launch_graph(graph, stream), "cudaGraphLaunch"))
    comm_->fail(e);
}

bool turn::is_capturing() const {
  const cuda::gpu& gpu = *comm_->gpu;
  const cuda::gpu::device_guard here(gpu);
  int capture = cuda::not_capturing;
  gpu.check(gpu.api.is_capturing(stream, &capture), "cudaStreamIsCapturing");
  return capture != cuda::not_capturing;
}

void turn::end(bool has_launched) noexcept {
  if (has_launched && !comm_->failed()) {
    cuda::gpu& gpu = *comm_->gpu;
    const cuda::gpu::device_guard here(gpu);
    try {
      gpu.require_live(stream);
      event_ = gpu.record(stream);
    } catch (...) {
      const error cause = core::to_error(std::current_exception());
      core::retry_allocation([&] { comm_->fail(cause); });
    }
  }
  has_ended_.store(true);
  comm_->wake_launch_thread();
}

}  // namespace convene::nccl
