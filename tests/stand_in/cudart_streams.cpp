// The entry points for streams and events.

#include <utility>

#include "stand_in/call.hpp"

using namespace stand_in;

namespace {

struct event {
  device* owner;
  mark recorded{};
  bool captured = false;
};

auto& event_handles() { return immortal<handles<cudaEvent_t, event>>(); }

std::shared_ptr<event> find_event(const call& self, cudaEvent_t handle) {
  self.context();
  require(handle != nullptr, cudaErrorInvalidResourceHandle);
  return event_handles().find(handle, self.name, "uses a destroyed event");
}

// For a call that asks about, or waits for, the event's latest record.
mark record_of(call& self, const event& target) {
  self.enter(*target.owner);
  require(!target.captured, cudaErrorCapturedEvent);
  check_capture_mode();
  return target.recorded;
}

cudaError_t create_stream(const char* name, cudaStream_t* handle, unsigned flags) {
  return cuda_call(name, may_block::yes, [&](call& self) {
    device& owner = self.enter(self.context());
    require(flags <= cudaStreamNonBlocking);
    *handle = stream_handles().add(std::make_shared<stream>(owner, flags == cudaStreamDefault));
    ++owner.streams;
  });
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  return create_stream(__func__, handle, flags);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned flags, int) {
  return create_stream(__func__, handle, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  return cuda_call(__func__, may_block::yes, [&](call& self) {
    require(handle != nullptr && handle != cudaStreamLegacy && handle != cudaStreamPerThread,
            cudaErrorInvalidResourceHandle);
    const auto target = find_stream(handle, self.context(), self.name);
    self.check_no_launch(*target);
    stream_handles().remove(handle);
    self.stall(target->owner);
    if (target->capturing) captures().erase(capture_of(target));
    target->destroyed = true;
    target->woken.notify_one();
    --target->owner.streams;
    check_sticky_error(target->owner);
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return cuda_call(__func__, may_block::yes, [&](call& self) {
    const auto target = self.enter(handle);
    check_not_capturing(*target);
    wait_for_all(self.held, target->predecessors());
    target->owner.trim_pools();
    check_sticky_error(target->owner);
  });
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  bool pending = false;
  const cudaError_t error = cuda_call(__func__, may_block::no, [&](call& self) {
    const auto target = self.enter(handle);
    check_not_capturing(*target);
    pending = !all_reached(target->predecessors());
  });
  return pending ? cudaErrorNotReady : error;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t awaited, unsigned) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    const auto target = self.enter_to_queue(handle);
    const auto source = find_event(self, awaited);
    require(!source->captured || target->capturing, cudaErrorStreamCaptureIsolation);
    target->push({.after = {source->recorded}});
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t function, void* argument) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    self.enter_to_queue(handle)->push({[=](lock& held) {
      held.unlock();
      function(argument);
      held.lock();
    }});
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    self.context();
    std::swap(*mode, this_thread().capture_mode);
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    if ((flags & (cudaEventDisableTiming | cudaEventBlockingSync)) != cudaEventDisableTiming)
      violation("an event needs cudaEventDisableTiming, and may not have cudaEventBlockingSync");
    device& owner = self.enter(self.context());
    *handle = event_handles().add(std::make_shared<event>(event{&owner}));
    ++owner.events;
    ++owner.events_created;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t on) {
  return cuda_call(__func__, may_block::no, [&](call& self) {
    const auto source = self.enter_to_queue(on);
    const auto target = find_event(self, handle);
    require(target->owner == &source->owner, cudaErrorInvalidResourceHandle);
    target->recorded = source->push({});
    target->captured = source->capturing;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  bool pending = false;
  const cudaError_t error = cuda_call(__func__, may_block::no, [&](call& self) {
    const auto target = find_event(self, handle);
    ++(on_loop() ? target->owner->queries_on_loop : target->owner->queries_off_loop);
    pending = !record_of(self, *target).reached();
  });
  return pending ? cudaErrorNotReady : error;
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  return cuda_call(__func__, may_block::yes, [&](call& self) {
    const auto target = find_event(self, handle);
    record_of(self, *target).wait(self.held);
    check_sticky_error(*target->owner);
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  return cuda_call(__func__, may_block::yes, [&](call& self) {
    device& owner = *find_event(self, handle)->owner;
    event_handles().remove(handle);
    self.stall(owner);
    --owner.events;
    check_sticky_error(owner);
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
