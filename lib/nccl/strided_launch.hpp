#pragma once

#include <span>
#include <vector>

#include "nccl/calls.hpp"
#include "nccl/communicator.hpp"
#include "nccl/task_queue.hpp"

namespace convene::nccl {

/// The launch of tasks of which some are strided: pack, NCCL's kernel, unpack. Only the launch
/// thread uses it, and its functions throw `exception`.
///
/// The copies that unpack are queued only once the kernel has ended. Behind a kernel that waits for
/// a dead peer they could fill CUDA's queue, and block this thread where no abort reaches it.
class strided_launch {
 public:
  /// Allocates the staging memory, and queues the copies that pack.
  strided_launch(communicator& comm, std::span<const task_ptr> tasks) : comm_(comm) {
    std::size_t bytes = 0;
    parts_.reserve(tasks.size());
    for (const task_ptr& t : tasks) bytes += parts_.emplace_back(t->op, t->prepared).bytes();
    if (bytes > 0) comm.staging = comm.gpu->allocate(bytes, comm.stream);
    auto* memory = static_cast<std::byte*>(comm.staging.get());
    for (device_staging& part : parts_) {
      part.bind(std::exchange(memory, memory + part.bytes()));
      part.pack(*comm.gpu, comm.stream);
    }
  }

  bool is_on(const communicator& comm) const noexcept { return &comm == &comm_; }

  /// Whether `advance` has yet to give the tasks their event, which it does at once after a
  /// failure.
  bool has_kernel() const noexcept { return kernel_ != nullptr; }

  result make_calls(handle raw) const {
    result code = success;
    for (const device_staging& part : parts_) {
      if (!is_error(code))
        code = nccl::make_calls(*comm_.nccl, raw, comm_.stream, part.op, part.prepared);
    }
    return code;
  }

  /// Call it until it returns true, which it does once all the work is on the stream.
  bool advance() {
    cuda::gpu& gpu = *comm_.gpu;
    if (!kernel_) {
      if (!comm_.end_launch()) return false;
      kernel_ = gpu.record(comm_.stream);
    }
    if (comm_.failed()) return true;
    if (std::ranges::any_of(parts_, &device_staging::has_outputs)) {
      if (gpu.is_pending(kernel_.get())) return false;
      for (const device_staging& part : parts_) part.unpack(gpu, comm_.stream);
    }
    comm_.staging.reset();
    return true;
  }

 private:
  communicator& comm_;
  std::vector<device_staging> parts_;
  cuda::pooled_event kernel_;  // Set once the kernel is on the stream.
};

}  // namespace convene::nccl
