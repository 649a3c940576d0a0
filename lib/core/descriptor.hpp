#pragma once

#include <unistd.h>

#include <string_view>
#include <utility>

#include "core/failure.hpp"

namespace convene::core {

/// Owns a file descriptor.
class descriptor {
 public:
  descriptor() noexcept = default;
  explicit descriptor(int fd) noexcept : fd_(fd) {}

  /// Takes a system call's result. If `fd` is negative, throws for `errno`, worded with `action`.
  descriptor(int fd, std::string_view action) : fd_(fd) {
    if (fd < 0) raise_errno(action);
  }

  descriptor(descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  descriptor& operator=(descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~descriptor() {
    if (fd_ >= 0) ::close(fd_);
  }

  int get() const noexcept { return fd_; }
  int release() noexcept { return std::exchange(fd_, -1); }
  explicit operator bool() const noexcept { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

}  // namespace convene::core
