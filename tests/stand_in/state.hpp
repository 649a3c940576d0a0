#pragma once

// The devices, with their knobs and counters. One mutex guards all that the stand-ins share, and
// their functions expect it to be held. Those that take the lock may release it for a while.

#include <array>
#include <bit>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

namespace stand_in {

using lock = std::unique_lock<std::mutex>;
lock take_lock();

[[noreturn]] void violation(const std::string& what);
bool on_loop();

/// The one T. It is never destroyed, because detached threads may run while the process exits.
template <class T>
T& immortal() {
  static T* const value = new T;
  return *value;
}

/// control.hpp says what each means.
struct readings {
  long devices = 8, seed = 0, driver_error = 0, cudart_version = 0, nccl_version = 0;
  long hold_kernels = 0, hold_launches = 0, hold_init = 0, launch_delay_us = 0, fail_init = 0;
  long fail_launch = 0, async_error = 0, hold_aborts = 0, silent_death = 0, buffered_sends = 0;
  long context_lock = 0, sticky_error = 0, memory_limit = 1L << 32, allow_leaks = 0;
  long hold_destroys = 0, hold_revokes = 0, queue_depth = 1024, futile_revokes = 0;
  long poll_delay_us = 0;
  long kernels = 0, launches = 0, most_queued = 0, most_calls = 0, queries_on_loop = 0,
       queries_off_loop = 0;
  long calls_on_loop = 0, events_created = 0, ids = 0, aborts = 0, destroys = 0, revokes = 0;
  long stops = 0, inits = 0, splits = 0, cuda_calls = 0, launches_on_loop = 0, mappings = 0;
  long contexts = 0, events = 0, streams = 0, communicators = 0, allocations = 0, cached_bytes = 0;
};

struct stream;

struct memory_pool {
  std::size_t release_threshold = 0;
  std::size_t cached = 0;  // Freed, and still mapped.
};

struct device : readings {
  /// A seeded random number below `bound`.
  std::uint64_t draw(std::uint64_t bound);
  /// Mostly does nothing, and sometimes sleeps for up to 200 microseconds.
  void jitter(lock& held);
  /// Unmaps what `pool` has cached beyond `keep`.
  void trim(memory_pool& pool, std::size_t keep);
  /// What every synchronisation does to the pools.
  void trim_pools();

  int index = 0;
  std::condition_variable changed;
  std::uint64_t draws = 0;
  std::shared_ptr<stream> legacy;
  std::vector<std::shared_ptr<stream>> active;  // The streams that have a thread.
  std::vector<std::shared_ptr<memory_pool>> pools;
  long queued_kernels = 0;
  bool kernel_resident = false;
  const void* launching = nullptr;  // The communicator whose launch is in progress.
};

inline constexpr int max_devices = 64;
device& device_at(int index);
/// For the knobs that belong to the whole process.
inline const readings& process() { return device_at(0); }

/// Gives out handles that are never reused, so that a stale one is always noticed.
template <class Handle, class T>
class handles {
 public:
  Handle add(std::shared_ptr<T> object) {
    const auto handle = std::bit_cast<Handle>(last_ += 16);
    objects_.emplace(handle, std::move(object));
    return handle;
  }

  std::shared_ptr<T> find(Handle handle, const char* user, const char* problem) const {
    const auto found = objects_.find(handle);
    if (found == objects_.end()) violation(std::string(user) + " " + problem);
    return found->second;
  }

  void remove(Handle handle) { objects_.erase(handle); }

 private:
  std::uintptr_t last_ = 0x1000;
  std::unordered_map<Handle, std::shared_ptr<T>> objects_;
};

}  // namespace stand_in
