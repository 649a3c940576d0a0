#pragma once

// A GPU as the scenarios use it, real or the stand-in, with no CUDA header.

#include <atomic>
#include <optional>

#include <convene/config.hpp>
#include <convene/tensor.hpp>

#include "contract/scenario.hpp"
#include "cuda/gpu.hpp"

namespace convene::test {

/// The functions of CUDA's runtime that the library itself has no use for.
struct extra_calls {
  cuda::status (*copy)(void*, const void*, std::size_t, int, cuda_stream) = nullptr;
  cuda::status (*call_on_host)(cuda_stream, void (*)(void*), void*) = nullptr;
  cuda::status (*begin_capture)(cuda_stream, int) = nullptr;
  cuda::status (*end_capture)(cuda_stream, void**) = nullptr;
  cuda::status (*destroy_graph)(void*) = nullptr;
  cuda::status (*instantiate_graph)(cuda_graph_exec*, void*, unsigned long long) = nullptr;
  cuda::status (*destroy_executable)(cuda_graph_exec) = nullptr;
  cuda::status (*current_device)(int*) = nullptr;
};
const extra_calls& cuda_calls();

/// 1 if CUDA cannot say, so that `connect` gets to report why.
int gpu_count();

/// The GPU of a rank in one of the suite's worlds, and in their groups.
device gpu_of(const communicator& group);

/// For a world whose ranks are on the GPUs from `first` on.
config gpu_config(int first);

// These are the stand-in's; see stand_in/control.hpp. Only the first two work without it.
bool on_stand_in();
bool mark_loop(bool is_loop);
void set_knob(const char* name, device where, long value);
long counter(const char* name, device where);

/// For the test's own calls to CUDA, which may block.
class using_gpu {
 public:
  explicit using_gpu(device where)
      : was_loop_(mark_loop(false)), gpu_(cuda::gpu::open(where.index())), guard_(gpu_) {}
  ~using_gpu() { mark_loop(was_loop_); }

  cuda::gpu* operator->() const noexcept { return &gpu_; }
  void check(cuda::status result) const { gpu_.check(result, "a call of the test"); }

 private:
  bool was_loop_;
  cuda::gpu& gpu_;
  cuda::gpu::device_guard guard_;
};

/// A non-blocking stream.
class test_stream {
 public:
  explicit test_stream(device where);
  test_stream(const test_stream&) = delete;
  test_stream& operator=(const test_stream&) = delete;
  ~test_stream();

  operator cuda_stream() const noexcept { return stream_; }

  /// What is queued from now on waits for `resume`, but no longer than `limit`.
  void stall(std::chrono::milliseconds limit = 30s);
  void resume() {
    if (stall_ != nullptr) stall_->resumed = true;
  }

  /// Whether the stall has reached its limit.
  bool expired() const { return stall_ != nullptr && stall_->expired; }

  void copy(const tensor& to, const tensor& from) const;

 private:
  struct stall_state {
    std::chrono::milliseconds limit{};
    std::atomic<bool> resumed = false;
    std::atomic<bool> expired = false;
  };

  device where_;
  cuda_stream stream_ = nullptr;
  stall_state* stall_ = nullptr;
};

/// These have finished when they return. They wait only for `stream`.
tensor upload(const_tensor_view values, device where);
void download(tensor_view to, const_tensor_view from, cuda_stream stream = nullptr);

/// A tensor of int32 that all have one value, and the value if they still do.
tensor filled(int value, device where, std::size_t count = 1000);
std::optional<int> value_of(const tensor& data, cuda_stream stream = nullptr);

/// Checks that device tensors can still be reduced.
step expect_gpus_usable(communicator group);

}  // namespace convene::test
