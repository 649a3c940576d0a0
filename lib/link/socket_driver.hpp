#pragma once

#include <sys/socket.h>

#include <memory>
#include <span>
#include <vector>

namespace convene::link {

enum class direction { in, out };

/// One non-blocking `recvmsg` or `sendmsg`.
struct socket_call {
  int fd = -1;
  msghdr message{};
  ssize_t result = 0;  ///< The bytes moved, or minus the error number.
};

struct readiness {
  int fd;
  direction way;
};

/// Makes the TCP transport's reads and writes, and reports readiness, with epoll or io_uring.
class socket_driver {
 public:
  virtual ~socket_driver() = default;

  /// Makes all the calls and sets their results. None is in flight when it returns, which is what
  /// lets a cancelled operation release its buffer at once.
  virtual void run(direction way, std::span<socket_call> calls) = 0;

  /// Asks `collect` to report `fd` at least once when it is ready, even if it is ready already.
  virtual void want(int fd, direction way) = 0;

  /// A hint that the input of `fd` need not be reported until the next `want`.
  virtual void ignore_input(int /*fd*/) {}

  /// Call after shutting `fd` down, and before closing it.
  virtual void forget(int fd) = 0;

  /// Appends the sockets that have become ready.
  virtual void collect(std::vector<readiness>& ready) = 0;

  /// A descriptor that, after a `collect`, becomes readable when there is more to collect.
  virtual int descriptor() const noexcept = 0;
};

std::unique_ptr<socket_driver> make_epoll_driver();

/// Throws `exception` where the kernel or a sandbox refuses io_uring.
std::unique_ptr<socket_driver> make_uring_driver(std::size_t sockets);

}  // namespace convene::link
