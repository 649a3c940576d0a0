#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "cuda/gpu.hpp"
#include "nccl/api.hpp"
#include "nccl/bell.hpp"
#include "nccl/settings.hpp"

namespace convene::nccl {

/// One group's NCCL communicator and stream on this rank.
///
/// A thread of its own, its keeper, makes them and ends them, and sleeps in between, while the
/// launcher uses them. Those calls can wait for other ranks without end, and a failed one spoils
/// its thread. This way they hold up nothing else, and no abort waits for another to begin.
class team : public std::enable_shared_from_this<team> {
 public:
  enum class stage {
    unborn,
    introducing,  ///< Loading the libraries and, on rank 0, making the id.
    introduced,
    joining,
    joined,
    gone,  ///< Nothing of it is left on the GPU.
  };

  /// It rings `launcher` whenever its stage or health changes.
  team(settings chosen, int rank, int size, std::shared_ptr<bell> launcher) noexcept
      : settings_(std::move(chosen)), rank_(rank), size_(size), launcher_(std::move(launcher)) {}

  // Any thread may call these.

  /// From now on nothing of it succeeds, and it will be aborted. The first cause stands. It is to
  /// be reported from `report_at`, or the earliest that is given later.
  void fail(const error& cause, core::time_point report_at = {});
  bool failed() const noexcept { return failed_.load(); }
  error failure() const;
  core::time_point report_at() const;

  /// Its last operation has finished.
  void close();
  bool closed() const noexcept { return closed_.load(); }

  stage now_at() const noexcept { return stage_.load(); }

  // For the launcher.

  void introduce();
  void join(const unique_id& chosen);

  /// Fails it for an error from NCCL.
  void fail(result code, std::string_view action);

  /// Gives the communicator and the stream back to the keeper.
  void retire();
  bool retired() const noexcept { return retired_.load(); }

  // Once it has been introduced.
  cuda::gpu* gpu = nullptr;
  const api* nccl = nullptr;
  cuda_stream stream = nullptr;
  unique_id id;

  handle communicator = nullptr;  ///< Once it has joined, and until it is retired.

  /// They differ during a launch, and for ever after one that has failed.
  std::atomic<std::uint64_t> launches_begun{0};
  std::atomic<std::uint64_t> launches_made{0};

 private:
  void keep();
  void prepare();
  void initialise();
  void dispose();
  void reach(stage next);
  template <class Condition>
  void sleep_until(Condition holds);

  const settings settings_;
  const int rank_;
  const int size_;
  const std::shared_ptr<bell> launcher_;
  bell keeper_;

  std::atomic<stage> stage_{stage::unborn};
  std::atomic<bool> failed_{false};
  std::atomic<bool> closed_{false};
  std::atomic<bool> retired_{false};
  std::shared_ptr<void> exit_delay_;  // An exit would tear CUDA down under its keeper.

  mutable std::mutex mutex_;
  error failure_;
  core::time_point report_at_ = core::never;
};

}  // namespace convene::nccl
