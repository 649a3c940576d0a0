#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include <convene/error.hpp>

#include "cuda/runtime.hpp"

namespace convene::cuda {

/// An event that returns to its GPU's pool when the last copy is dropped.
using pooled_event = std::shared_ptr<CUevent_st>;

/// Throws `exception` for `cudaStreamPerThread`, which names a different stream on each thread.
void require_shared(cuda_stream stream);

/// One GPU's context, pool of events and allocations. It is never destroyed, and is thread-safe.
class gpu {
 public:
  /// Lets a user's thread make CUDA calls for this GPU. It restores the thread's current device,
  /// creates no context on another GPU, and keeps the calls from breaking the capture of a graph.
  class device_guard {
   public:
    explicit device_guard(const gpu& target) noexcept;
    device_guard(const device_guard&) = delete;
    device_guard& operator=(const device_guard&) = delete;
    ~device_guard();

   private:
    const gpu& gpu_;
    CUctx_st* previous_ = nullptr;
    int capture_mode_ = relaxed_capture;
  };

  /// The first call for a GPU blocks while it loads the runtime, from `runtime_path` if that is not
  /// empty, and makes a context. Throws `exception`, naming what is missing.
  static gpu& open(int index, const std::string& runtime_path = {});

  struct driver_context {
    CUctx_st* own = nullptr;
    status (*get_current)(CUctx_st**) = nullptr;
    status (*set_current)(CUctx_st*) = nullptr;
  };

  gpu(const runtime& loaded, int number, const driver_context& context) noexcept
      : api(loaded), index(number), context_(context) {}

  /// Binds a thread of ours to this GPU for good, so that it needs no `device_guard`.
  void adopt_thread() const;

  /// `outcome` returns a failed status as an error, and `check` throws that. Both clear it, so that
  /// the user's `cudaGetLastError` does not report it.
  error outcome(status result, std::string_view action) const;
  void check(status result, std::string_view action) const;

  /// An event that fires after what is now queued on `stream`. Throws `exception`.
  pooled_event record(cuda_stream stream);

  /// Makes later work on `stream` wait for `event`. Throws `exception`.
  void wait_on(cuda_stream stream, cuda_event event) const;

  /// As `wait_on`, but returns false if it cannot, as for a stream that is being captured.
  bool try_wait_on(cuda_stream stream, cuda_event event) const;

  /// Queues a copy of `rows` runs of `width` bytes, each a pitch after the last. Throws
  /// `exception`.
  void copy_rows(void* to, std::size_t to_pitch, const void* from, std::size_t from_pitch,
                 std::size_t width, std::size_t rows, cuda_stream stream) const;

  bool is_pending(cuda_event event) const { return api.query(event) == not_ready; }

  /// Destroys all but `keep` of the spare events. It can block.
  void trim_events(std::size_t keep);

  /// Both throw `exception` (`invalid_argument`): `require_own` for memory that is neither this
  /// GPU's nor managed, and `require_live` for a stream that is being captured into a graph.
  void require_own(const void* data, std::string_view name) const;
  void require_live(cuda_stream stream) const;

  /// Zeroed memory, allocated and later freed in the order of `stream`. Throws `exception`.
  std::shared_ptr<void> allocate(std::size_t bytes, cuda_stream stream);

  /// Gives the driver the memory that has been freed, which `allocate` otherwise keeps for reuse.
  void release_cached_memory();

  /// Whether `data` is within memory from `allocate` on `stream`. If so, the stream still exists.
  bool is_allocated_on(cuda_stream stream, const void* data) const;

  const runtime& api;
  const int index;

 private:
  driver_context make_context() const;
  memory_pool pool();

  const driver_context context_;
  mutable std::mutex mutex_;
  std::vector<cuda_event> spare_;

  std::mutex pool_mutex_;  // Held while the pool is made, which may stall in the driver.
  memory_pool pool_ = nullptr;

  struct allocation {
    std::size_t bytes;
    cuda_stream stream;
  };
  std::map<std::uintptr_t, allocation> allocations_;  // By address.
};

}  // namespace convene::cuda
