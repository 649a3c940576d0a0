// The entry points that capture and replay graphs.

#include <utility>

#include "stand_in/call.hpp"

using namespace stand_in;

namespace {

auto& graph_handles() { return immortal<handles<cudaGraph_t, graph>>(); }
auto& executable_handles() { return immortal<handles<cudaGraphExec_t, graph>>(); }

template <class Handle>
cudaError_t destroy_graph(const char* name, handles<Handle, graph>& all, Handle handle) {
  return cuda_call(name, may_block::no, [&](call& self) {
    require(handle != nullptr);
    all.find(handle, name, "uses a destroyed graph");
    all.remove(handle);
    self.enter(self.context());
  });
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    const auto target = self.enter_to_queue(handle);
    require(target != target->owner.legacy, cudaErrorStreamCaptureUnsupported);
    require(!std::exchange(target->capturing, true), cudaErrorIllegalState);
    captures().push_back({target, mode, std::this_thread::get_id()});
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    const auto target = self.enter(handle);
    *status = target->capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    if (target->capturing && capture_of(target)->invalidated)
      *status = cudaStreamCaptureStatusInvalidated;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* made) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    const auto target = self.enter(handle);
    require(target->capturing, cudaErrorIllegalState);
    const capture ended = *capture_of(target);
    require(
        ended.mode == cudaStreamCaptureModeRelaxed || ended.thread == std::this_thread::get_id(),
        cudaErrorStreamCaptureWrongThread);
    captures().erase(capture_of(target));
    target->capturing = false;
    const auto nodes = std::make_shared<graph>(std::exchange(target->captured, {}));
    *made = ended.invalidated ? nullptr : graph_handles().add(nodes);
    require(!ended.invalidated, cudaErrorStreamCaptureInvalidated);
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* made, cudaGraph_t handle, unsigned long long) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    self.enter(self.context());
    require(handle != nullptr);
    *made =
        executable_handles().add(graph_handles().find(handle, self.name, "uses a destroyed graph"));
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    const auto target = self.enter_to_queue(handle);
    require(executable != nullptr);
    require(!target->capturing, cudaErrorStreamCaptureUnsupported);
    const auto nodes = executable_handles().find(executable, self.name, "uses a destroyed graph");
    for (const auto& node : *nodes) node(*target);
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t handle) {
  return destroy_graph(__func__, graph_handles(), handle);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t handle) {
  return destroy_graph(__func__, executable_handles(), handle);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
