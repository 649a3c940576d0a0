#include "stand_in/call.hpp"

#include <algorithm>

#include "stand_in/control.hpp"

namespace stand_in {

thread_state& this_thread() {
  thread_local thread_state state;
  return state;
}

device& current_device() {
  return this_thread().context != nullptr ? *this_thread().context : device_at(0);
}

std::vector<capture>& captures() { return immortal<std::vector<capture>>(); }

std::vector<capture>::iterator capture_of(const std::shared_ptr<stream>& target) {
  return std::ranges::find(captures(), target, &capture::of);
}

handles<cudaStream_t, stream>& stream_handles() {
  return immortal<handles<cudaStream_t, stream>>();
}

std::shared_ptr<stream> find_stream(cudaStream_t handle, device& current, const char* user) {
  if (handle == nullptr || handle == cudaStreamLegacy) return current.legacy;
  if (handle != cudaStreamPerThread)
    return stream_handles().find(handle, user, "uses a destroyed stream");
  thread_local std::array<std::shared_ptr<stream>, max_devices> per_thread;
  auto& own = per_thread[static_cast<std::size_t>(current.index)];
  if (!own) own = std::make_shared<stream>(current, true);
  return own;
}

call::call(const char* function, may_block blocks) : name(function), held(take_lock()) {
  ++this_thread().calls_in_progress;
  if (blocks == may_block::yes && on_loop())
    violation(std::string(name) + " can block, and was called on the loop");
}

call::~call() {
  --this_thread().calls_in_progress;
  if (on_loop()) ++(subject != nullptr ? *subject : current_device()).calls_on_loop;
}

void call::need_driver() const {
  require(process().driver_error == 0, static_cast<cudaError_t>(process().driver_error));
  require(process().devices > 0, cudaErrorNoDevice);
}

void call::bind(device& target) const {
  if (target.contexts == 0) {
    if (on_loop()) violation(std::string(name) + " creates a context on the loop");
    target.contexts = 1;
    target.legacy = std::make_shared<stream>(target, true);
  }
  this_thread().context = &target;
}

device& call::context() const {
  need_driver();
  bind(current_device());
  return current_device();
}

void call::stall(device& target) {
  subject = &target;
  while (target.context_lock != 0) target.changed.wait(held);
}

device& call::enter(device& target) {
  stall(target);
  check_sticky_error(target);
  return target;
}

std::shared_ptr<stream> call::enter(cudaStream_t handle) {
  auto found = find_stream(handle, context(), name);
  enter(found->owner);
  // The legacy stream would have to wait for a blocking stream that is not running.
  for (const capture& each : captures()) {
    require(!each.of->blocking || found != each.of->owner.legacy, cudaErrorStreamCaptureImplicit);
  }
  return found;
}

std::shared_ptr<stream> call::enter_to_queue(cudaStream_t handle) {
  auto found = enter(handle);
  check_no_launch(*found);
  return found;
}

void call::check_no_launch(const stream& target) const {
  if (target.launches != 0)
    violation(std::string(name) + " acts on a stream before the launch for it has ended");
}

void check_sticky_error(const device& target) {
  require(target.sticky_error == 0, static_cast<cudaError_t>(target.sticky_error));
}

void check_capture_mode() {
  const cudaStreamCaptureMode mode = this_thread().capture_mode;
  bool allowed = true;
  for (capture& each : captures()) {
    if (mode == cudaStreamCaptureModeRelaxed || each.mode == cudaStreamCaptureModeRelaxed) continue;
    const bool both_global = mode == cudaStreamCaptureModeGlobal && each.mode == mode;
    if (!both_global && each.thread != std::this_thread::get_id()) continue;
    each.invalidated = true;
    allowed = false;
  }
  require(allowed, cudaErrorStreamCaptureUnsupported);
}

void check_not_capturing(const stream& target) {
  for (capture& each : captures()) each.invalidated |= each.of.get() == &target;
  require(!target.capturing, cudaErrorStreamCaptureUnsupported);
  check_capture_mode();
}

}  // namespace stand_in

int stand_in_is_inside() { return stand_in::this_thread().calls_in_progress; }
