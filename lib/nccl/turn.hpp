#pragma once

#include <atomic>
#include <memory>
#include <span>

#include "backend/device_backend.hpp"
#include "nccl/communicator.hpp"

namespace convene::nccl {

/// The preparation of a task that the launch thread does not launch itself. When the task's place
/// comes, that thread grants it, and launches nothing until the turn's holder has called `end`.
class turn final : public backends::preparation {
 public:
  turn(std::shared_ptr<communicator> on, cuda_stream users, core::time_point due) noexcept
      : preparation(backends::device_action::turn),
        stream(users),
        deadline(due),
        comm_(std::move(on)) {}

  convene::device device() const noexcept { return device::cuda(comm_->gpu->index); }
  void wake_launch_thread() const { comm_->wake_launch_thread(); }

  // For the holder, once the turn is granted. A failure fails the communicator, and so the task.

  void call(const backend::operation& op);
  void call(std::span<const batch::entry> entries);
  void launch(cuda_graph_exec graph);

  /// Throws `exception` if CUDA cannot say.
  bool is_capturing() const;

  /// Gives the GPU back. With `has_launched`, later tasks follow what is now on the stream.
  void end(bool has_launched) noexcept;

  // For the launch thread.

  bool has_ended() const noexcept { return has_ended_.load(); }

  /// Requires `has_ended`. Null if nothing was launched, or the communicator has failed.
  cuda::pooled_event take_event() const noexcept { return std::move(event_); }

  const cuda_stream stream;
  const core::time_point deadline;

 private:
  const std::shared_ptr<communicator> comm_;
  mutable cuda::pooled_event event_;
  std::atomic<bool> has_ended_{false};
};

}  // namespace convene::nccl
