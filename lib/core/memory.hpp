#pragma once

// What the library does about the allocator: its failures, and its pauses.

#include <chrono>
#include <cstdlib>
#include <exception>
#include <new>
#include <thread>

#include <convene/error.hpp>

namespace convene::core {

/// `limit_exceeded`. It was made in advance, so using it allocates nothing.
const error& out_of_memory() noexcept;

/// Throws `thrown` if it is a `std::bad_alloc`.
inline void rethrow_if_out_of_memory(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::bad_alloc&) {
    throw;
  } catch (...) {  // NOLINT(bugprone-empty-catch): it is the caller's to handle
  }
}

/// glibc sets freed small blocks aside, and merges them all at the next large allocation, which
/// after a few hundred thousand takes 50 ms. So whatever may free that many calls this now and
/// then.
inline void merge_freed_blocks() noexcept {
  void* volatile large = std::malloc(4096);  // NOLINT(*-no-malloc)
  std::free(large);                          // NOLINT(*-no-malloc)
}

/// Calls `work` until it throws no `std::bad_alloc`. This is for the few bytes without which not
/// even a failure could be reported, such as those that post a handler.
template <class Work>
void retry_allocation(Work work) {
  while (true) {
    try {
      work();
      return;
    } catch (const std::bad_alloc&) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

}  // namespace convene::core
