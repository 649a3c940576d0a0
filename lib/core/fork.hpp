#pragma once

// A forked child shares its parent's sockets, epoll sets and shared memory, and has none of its
// threads. So the child must neither use nor destroy an inherited object that owns any of those.

#include <atomic>
#include <memory>
#include <utility>

#include "core/descriptor.hpp"

namespace convene::core {

/// Remembers which process constructed it, so that its owner can tell when it is in a forked child.
class process_stamp {
 public:
  process_stamp() noexcept;

  /// Whether the constructing process has forked and this is the child. It makes no system call.
  bool is_inherited() const noexcept {
    return forks_at_birth_ != fork_depth.load(std::memory_order_relaxed);
  }

 private:
  // Changes only in a child's fork handler, when there is one thread, so loads need no ordering.
  static inline std::atomic<unsigned> fork_depth{0};
  unsigned forks_at_birth_;
};

/// Owns a descriptor that a forked child closes at once. Linux has such a flag only for `exec`.
class close_on_fork {
 public:
  explicit close_on_fork(descriptor owned);
  close_on_fork(const close_on_fork&) = delete;
  close_on_fork& operator=(const close_on_fork&) = delete;
  ~close_on_fork();

  /// Returns -1 in a forked child.
  int get() const noexcept { return maker_.is_inherited() ? -1 : fd_; }

 private:
  process_stamp maker_;
  int fd_;
};

/// Keeps `object` reachable until the process ends, so that no leak checker reports it.
void leave_to_exit(void* object) noexcept;

/// As `std::make_shared`, but a forked child never destroys the object.
template <class T, class... Args>
std::shared_ptr<T> make_fork_safe(Args&&... args) {
  return {new T(std::forward<Args>(args)...), [maker = process_stamp()](T* object) {
            if (maker.is_inherited()) return leave_to_exit(object);
            delete object;
          }};
}

}  // namespace convene::core
