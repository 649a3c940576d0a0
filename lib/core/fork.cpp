#include "core/fork.hpp"

#include <pthread.h>

#include <mutex>
#include <new>
#include <set>

namespace convene::core {
namespace {

struct descriptors_to_close {
  std::mutex mutex;
  std::set<int> open;
};

/// The set is never destroyed, since a static object's destructor may still close a communicator.
descriptors_to_close& to_close() {
  static descriptors_to_close* const all = [] {
    auto* made = new descriptors_to_close;
    // The mutex is held across the fork, so that the child finds the set in a consistent state.
    pthread_atfork([] { to_close().mutex.lock(); }, [] { to_close().mutex.unlock(); },
                   [] {
                     for (const int fd : std::exchange(to_close().open, {})) ::close(fd);
                     to_close().mutex.unlock();
                   });
    return made;
  }();
  return *all;
}

}  // namespace

close_on_fork::close_on_fork(descriptor owned) : fd_(owned.get()) {
  const std::lock_guard lock(to_close().mutex);
  to_close().open.insert(fd_);
  owned.release();
}

close_on_fork::~close_on_fork() {
  if (maker_.is_inherited()) return;
  const std::lock_guard lock(to_close().mutex);
  to_close().open.erase(fd_);
  ::close(fd_);
}

process_stamp::process_stamp() noexcept : forks_at_birth_(fork_depth.load()) {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ++fork_depth; });
}

void leave_to_exit(void* object) noexcept {
  struct entry {
    void* object;
    entry* older;
  };
  static std::atomic<entry*> newest{nullptr};  // Only a leak checker reads this list.
  if (auto* added = new (std::nothrow) entry{object, nullptr})
    added->older = newest.exchange(added);
}

}  // namespace convene::core
