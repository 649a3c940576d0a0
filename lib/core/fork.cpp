#include "core/fork.hpp"

#include <pthread.h>

#include <new>

namespace convene::core {

process_stamp::process_stamp() noexcept : forks_at_birth_(fork_depth.load()) {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ++fork_depth; });
}

void leave_to_exit(void* object) noexcept {
  struct entry {
    void* object;
    entry* older;
  };
  static std::atomic<entry*> newest{nullptr};
  if (auto* added = new (std::nothrow) entry{object, nullptr})
    added->older = newest.exchange(added);
}

}  // namespace convene::core
