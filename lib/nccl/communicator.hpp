#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "cuda/gpu.hpp"
#include "nccl/api.hpp"
#include "nccl/settings.hpp"
#include "nccl/wake_event.hpp"
#include "nccl/warm_up.hpp"

namespace convene::nccl {

/// What a GPU's communicators share with its launch thread.
struct device_state {
  wake_event wake_launch_thread;  ///< Notified when a communicator's stage or health changes.

  /// How many communicators are being destroyed or aborted. That frees memory, which may hold the
  /// driver's lock until the running kernels end.
  std::atomic<int> teardowns{0};

  std::atomic<int> unfinished_tasks{0};  ///< At 0, the GPU is free for whatever comes next.
};

/// An NCCL communicator and its CUDA stream on this rank.
///
/// A lifecycle thread of its own creates and destroys them, and sleeps while the launch thread uses
/// them. NCCL's init, destroy and abort can wait for other ranks for ever, and a failed one leaves
/// its thread unusable for NCCL. With a thread for each communicator, no other thread is stuck in
/// those calls, and every abort can begin without waiting for another to return.
class communicator : public std::enable_shared_from_this<communicator> {
 public:
  enum class stage {
    created,
    loading,  ///< Loading the libraries and, on rank 0, making the id.
    loaded,
    initialising,
    ready,
    destroyed,  ///< Nothing of it is left on the GPU.
  };

  communicator(settings chosen, const void* of, int rank, int size,
               std::shared_ptr<device_state> shared) noexcept
      : world(of),
        settings_(std::move(chosen)),
        rank_(rank),
        size_(size),
        device_(std::move(shared)) {}

  // Any thread may call these.

  /// Marks the communicator as failed: no more of its tasks succeed, and it will be aborted. Tasks
  /// report the first cause, no sooner than the earliest `report_at` that any call has given.
  void fail(const error& cause, core::time_point report_at = {});
  bool failed() const noexcept { return failed_.load(); }
  error failure() const;
  core::time_point report_at() const;

  /// Call when the group's last operation has finished. The launch thread then retires it.
  void close();
  bool closed() const noexcept { return closed_.load(); }

  int rank() const noexcept { return rank_; }
  int size() const noexcept { return size_; }
  device_state& device() const noexcept { return *device_; }
  void wake_launch_thread() const { device_->wake_launch_thread.notify(); }

  stage current_stage() const noexcept { return stage_.load(); }

  /// An aborted kernel's event fires like any other, and NCCL also aborts by itself when a launch
  /// fails. So take a mark, which counts the launches begun, *after* an event has fired. The kernel
  /// ran unharmed if the communicator then proves healthy up to that mark.
  std::uint64_t mark() const noexcept { return launches_begun_.load(); }
  bool is_healthy_up_to(std::uint64_t mark) const noexcept {
    return launches_made_.load() >= mark && !failed();
  }

  /// Makes `calls(handle)` on this thread, and returns once they are on their stream. It does
  /// nothing if the communicator has failed or ended, and an error fails it. Only a queue's allows
  /// this.
  template <class Calls>
  void call_directly(Calls calls) {
    const std::lock_guard lock(use_);
    if (handle_ == nullptr || failed()) return;
    ++launches_begun_;
    result code = calls(handle_);
    // NCCL_COMM_BLOCKING=0 makes even a queue's communicator non-blocking.
    while (code == in_progress && !failed()) code = nccl->state_of(handle_);
    if (is_error(code)) fail(code, "launching");
    if (!failed()) ++launches_made_;
  }

  /// Call before a capture. NCCL's abort and destroy then wait until the graph has been destroyed.
  void note_capture() noexcept { has_graphs_.store(true); }
  bool has_graphs() const noexcept { return has_graphs_.load(); }

  // For the launch thread.

  /// Starts the lifecycle thread, which goes as far as `stage::loaded`.
  void load();

  /// Tells the lifecycle thread to initialise NCCL's communicator, and so reach `stage::ready`.
  void init_rank(const unique_id& chosen);

  /// Makes `calls` as one NCCL group. Returns false if the communicator has failed or ended.
  bool begin_launch(const std::function<result(handle)>& calls);

  /// Polls the launch, and returns whether it has ended, in success or failure. Once the abort has
  /// begun, it always returns false.
  bool end_launch();
  bool is_launching() const noexcept { return launching_.load(); }

  /// Asks NCCL for errors: a kernel whose connection has failed spins on, and fires no event.
  void check_health();

  /// Tells the lifecycle thread that the launch thread will not use the CUDA stream again.
  void retire();
  bool retired() const noexcept { return retired_.load(); }

  /// Lets the lifecycle thread free the communicator, which it otherwise only stops. Call it when
  /// no task will use the communicator again.
  void allow_free();

  const void* const world;  ///< An id that the communicators of one rank of one world share.

  /// Set, before the first task, if the communicator is a queue's. It is then a blocking one.
  std::optional<warm_up_plan> queue;

  // Valid from `stage::loaded` on.
  cuda::gpu* gpu = nullptr;
  const api* nccl = nullptr;
  cuda_stream stream = nullptr;
  unique_id id;
  /// The memory of the strided launch that is in progress. It is freed in the order of `stream`:
  /// by the launch thread, or after a failure by the lifecycle thread, when NCCL has let go.
  std::shared_ptr<void> staging;

 private:
  void fail(result code, std::string_view action);
  void delay_exit();

  // These run on the lifecycle thread.
  void run_lifecycle();
  void prepare();
  void initialise();
  bool become_queue(const warm_up_plan& plan);
  bool lock_out_callers(std::unique_lock<std::mutex>& lock);
  bool await_state(handle raw, result returned, std::string_view action);
  void destroy_or_abort();
  bool revoke(handle raw);
  void reach(stage next);
  template <class Condition>
  void sleep_until(Condition holds, core::time_point deadline = core::never);
  bool is_over() const noexcept { return failed() || retired() || may_free_.load(); }

  const settings settings_;
  const int rank_;
  const int size_;
  const std::shared_ptr<device_state> device_;
  wake_event wake_lifecycle_;

  std::atomic<stage> stage_{stage::created};
  std::atomic<bool> failed_{false};
  std::atomic<bool> closed_{false};
  std::atomic<bool> retired_{false};
  std::atomic<bool> may_free_{false};

  // NCCL allows one call at a time on a communicator. `use_` is held only around NCCL's calls, so
  // an abort does not wait for a launch thread that is stalled in CUDA behind the kernel to abort.
  std::mutex use_;
  handle handle_ = nullptr;
  handle slot_ = nullptr;   // The output of `init`, which NCCL's own thread writes again when done.
  handle other_ = nullptr;  // While a queue is set up: the output of `split`, and then its parent.
  std::thread warming_;
  std::atomic<bool> is_warm_{false};
  std::atomic<bool> has_graphs_{false};
  std::atomic<bool> launching_{false};
  std::atomic<std::uint64_t> launches_begun_{0};
  std::atomic<std::uint64_t> launches_made_{0};  // Those that have ended with no failure.

  mutable std::mutex mutex_;
  error failure_;
  core::time_point report_at_ = core::never;
  std::shared_ptr<void> exit_delay_;  // An exit would tear CUDA down under the lifecycle thread.
};

}  // namespace convene::nccl
