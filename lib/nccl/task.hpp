#pragma once

#include <algorithm>
#include <atomic>
#include <memory>

#include <convene/backend.hpp>

#include "backend/device_backend.hpp"
#include "nccl/device_staging.hpp"
#include "nccl/turn.hpp"

namespace convene::nccl {

/// The pause before the next poll of something that has been awaited for `age`. On average that
/// lengthens the wait by less than 1%.
inline std::chrono::nanoseconds polling_pause(std::chrono::nanoseconds age) noexcept {
  constexpr std::chrono::nanoseconds millisecond = std::chrono::milliseconds(1);
  return age < millisecond ? std::chrono::nanoseconds(0) : std::min(age / 64, millisecond);
}

/// One rank's part in an operation, from the backend's `start` until the GPU no longer uses its
/// buffers. The launch thread owns it, and the engine's thread may poll it.
class task {
 public:
  /// The ranks in `started` are those of the communicator `in`. `how` must last as long as the
  /// task.
  task(backend::operation started, const backends::preparation& how,
       std::shared_ptr<communicator> in, polling_kind poller) noexcept
      : op(std::move(started)),
        prepared(how),
        comm(std::move(in)),
        polling(poller),
        is_strided(device_staging::is_needed(how)) {}

  /// The task's preparation if the task is a turn, and otherwise null.
  const turn* as_turn() const noexcept {
    return prepared.action == backends::device_action::turn ? static_cast<const turn*>(&prepared)
                                                            : nullptr;
  }

  /// Lets the holder of a turn launch, if that has not been done yet.
  void grant() {
    if (!granted_.exchange(true)) backends::report_granted(op);
  }

  /// Whether the task is a step of a setup that destroys an NCCL communicator. A queue's
  /// initialisation destroys the one that it was split from.
  bool frees_memory() const noexcept;

  /// Called by the launch thread once the kernel is on the stream, between `previous` and `event`.
  void set_launched(cuda::pooled_event event, std::weak_ptr<task> previous);

  /// Whether the user's GPU work that produces this task's input has yet to end.
  bool awaits_input() const;

  /// Whether this task or an earlier one `awaits_input`. Requires that this task is launched.
  bool awaits_producer() const;

  /// Roughly how many calls to NCCL the task takes.
  std::size_t calls() const noexcept;

  /// Whether the completion event has fired. If the GPU itself has failed, this fails the
  /// communicator. The caller needs a `device_guard`, unless the GPU has adopted its thread.
  bool has_run();

  /// Requires `has_run`. If the communicator is known to be healthy, this finishes the task and
  /// returns true. If the communicator has failed, the launch thread has to finish the task.
  bool try_succeed();

  void finish(const error& outcome);

  bool launched() const noexcept { return launched_.load(); }
  bool finished() const noexcept { return finished_.load(); }
  cuda_event event() const noexcept { return event_.get(); }

  const backend::operation op;
  const backends::preparation& prepared;
  const std::shared_ptr<communicator> comm;
  const polling_kind polling;
  const bool is_strided;

  /// NCCL has been given the buffers, and there is no event yet to say when it releases them. Only
  /// the launch thread uses this.
  bool in_doubt = false;

 private:
  cuda::pooled_event event_;
  std::weak_ptr<task> previous_;
  // Holds off `finish` during a query of `opts.after`, which the user may destroy afterwards.
  mutable std::mutex finishing_;
  std::atomic<bool> granted_{false};
  std::atomic<bool> launched_{false};
  std::atomic<bool> finished_{false};
  std::atomic<std::uint64_t> mark_{0};  // `comm->mark()` when the event was seen to fire, or 0.
};

}  // namespace convene::nccl
