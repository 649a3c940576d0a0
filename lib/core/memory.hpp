#pragma once

// Helpers for the allocator's failures and pauses.

#include <chrono>
#include <cstdlib>
#include <exception>
#include <new>
#include <thread>

#include <convene/error.hpp>

namespace convene::core {

/// Returns a `limit_exceeded` error that was made in advance, so that using it allocates nothing.
const error& out_of_memory() noexcept;

/// Rethrows `thrown` if it is a `std::bad_alloc`, and otherwise does nothing.
inline void rethrow_if_out_of_memory(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::bad_alloc&) {
    throw;
  } catch (...) {  // NOLINT(bugprone-empty-catch): it is the caller's to handle
  }
}

/// Makes glibc merge its freed small blocks now. Otherwise the next large allocation merges them
/// all, which takes 50 ms after a few hundred thousand frees. So code that may free that many
/// blocks must call this now and then.
inline void merge_freed_blocks() noexcept {
  void* volatile large = std::malloc(4096);  // NOLINT(*-no-malloc)
  std::free(large);                          // NOLINT(*-no-malloc)
}

/// Retries `work` every millisecond while it throws `std::bad_alloc`. This is only for the few
/// bytes without which not even a failure could be reported, such as those that post a handler.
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
