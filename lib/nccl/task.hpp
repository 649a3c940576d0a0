#pragma once

#include <algorithm>
#include <atomic>
#include <memory>

#include <convene/backend.hpp>

#include "backend/device_backend.hpp"
#include "nccl/communicator.hpp"

namespace convene::nccl {

/// How long to leave something that has been awaited for `age` before looking again. It is then
/// noticed less than 1% late on average.
inline std::chrono::nanoseconds polling_pause(std::chrono::nanoseconds age) noexcept {
  constexpr std::chrono::nanoseconds millisecond = std::chrono::milliseconds(1);
  return age < millisecond ? std::chrono::nanoseconds(0) : std::min(age / 64, millisecond);
}

/// One rank's part in an operation, from the backend's `start` until the GPU lets go of it.
class task {
 public:
  task(const backend::operation& started, std::shared_ptr<communicator> in,
       polling_kind poller) noexcept
      : op(started),
        prepared(backends::preparation_of(started)),
        comm(std::move(in)),
        polling(poller) {}

  /// For the launch thread: the task is on the stream, after any `previous` and before `event`.
  void set_launched(cuda::pooled_event event, std::weak_ptr<task> previous);

  /// Whether the work that makes its own input has yet to end.
  bool awaits_input() const;

  /// Once it is launched: whether it, or a task before it, waits for the work on a user's stream.
  bool awaits_producer() const;

  /// How many calls to NCCL it takes, about.
  std::size_t calls() const noexcept;

  /// Whether its event has fired; from a thread that may make calls for the GPU. If the GPU itself
  /// has failed, this fails the communicator.
  bool has_run();

  /// Once it has run: finishes it, if its communicator is known to be healthy. If that has failed,
  /// the launch thread has to finish the task.
  bool try_succeed();

  void finish(const error& outcome);

  bool launched() const noexcept { return launched_.load(); }
  bool finished() const noexcept { return finished_.load(); }
  cuda_event event() const noexcept { return event_.get(); }

  const backend::operation op;
  const backends::preparation& prepared;
  const std::shared_ptr<communicator> comm;
  const polling_kind polling;

  /// The launch thread's. NCCL has the task, and no event yet tells when it has let go.
  bool in_doubt = false;

 private:
  cuda::pooled_event event_;
  std::weak_ptr<task> previous_;
  mutable std::mutex finishing_;  // The user's event may go once the task has finished.
  std::atomic<bool> launched_{false};
  std::atomic<bool> finished_{false};
  std::atomic<std::uint64_t> mark_{0};  // `comm->mark()`, when it was seen to have run.
};

}  // namespace convene::nccl
