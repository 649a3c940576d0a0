#pragma once

// What the entry points share: the calling thread's context, the handles, and the rules of capture.

#include <cuda_runtime_api.h>

#include <thread>

#include "stand_in/streams.hpp"

namespace stand_in {

struct thread_state {
  device* context = nullptr;
  cudaError_t last_error = cudaSuccess;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
  int calls_in_progress = 0;
};
thread_state& this_thread();
/// Device 0 for a thread without a context.
device& current_device();

struct capture {
  std::shared_ptr<stream> of;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  bool invalidated = false;
};
std::vector<capture>& captures();
std::vector<capture>::iterator capture_of(const std::shared_ptr<stream>& target);

handles<cudaStream_t, stream>& stream_handles();
/// The default streams are those of `current`.
std::shared_ptr<stream> find_stream(cudaStream_t handle, device& current, const char* user);

/// Ends an entry point with an error.
struct cuda_failure {
  cudaError_t code;
};
inline void require(bool condition, cudaError_t otherwise = cudaErrorInvalidValue) {
  if (!condition) throw cuda_failure{otherwise};
}

enum class may_block : bool { no, yes };

/// One call into a stand-in. It holds the lock, and its members may throw `cuda_failure`.
struct call {
  call(const char* function, may_block blocks);
  ~call();

  void need_driver() const;
  /// Makes a device's context current, and creates it if need be.
  void bind(device& target) const;
  /// The current device, which is given a context if the thread has none.
  device& context() const;
  /// Waits for the device's context lock.
  void stall(device& target);
  /// Stalls, and fails if the device has a sticky error.
  device& enter(device& target);

  std::shared_ptr<stream> enter(cudaStream_t handle);
  /// Enters a stream to put something on it.
  std::shared_ptr<stream> enter_to_queue(cudaStream_t handle);
  void check_no_launch(const stream& target) const;

  const char* name;
  lock held;
  device* subject = nullptr;
};

void check_sticky_error(const device& target);
/// For a call that is unsafe during a capture. It fails, and spoils those that it may not disturb.
void check_capture_mode();
/// As `check_capture_mode`, for a call that asks about, or waits for, one stream.
void check_not_capturing(const stream& target);

/// Runs the body of a CUDA entry point.
template <class Body>
cudaError_t cuda_call(const char* name, may_block blocks, Body body) {
  call self(name, blocks);
  ++current_device().cuda_calls;
  try {
    body(self);
    return cudaSuccess;
  } catch (const cuda_failure& failure) {
    return this_thread().last_error = failure.code;
  }
}

}  // namespace stand_in
