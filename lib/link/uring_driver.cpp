#include <poll.h>

#include <cerrno>
#include <unordered_set>

#include <liburing.h>

#include "core/failure.hpp"
#include "link/socket_driver.hpp"

namespace convene::link {
namespace {

/// One system call serves every socket in a `run`, and `collect` needs none to find ready sockets.
/// Transfers have MSG_DONTWAIT, so they complete within that call; only polls stay in the kernel.
class uring_driver final : public socket_driver {
 public:
  explicit uring_driver(std::size_t sockets) {
    // A socket has at most two polls and one transfer in the ring.
    const int status = io_uring_queue_init(static_cast<unsigned>(3 * sockets + 1), &ring_, 0);
    if (status < 0) {
      core::raise(errc::unsupported, "io_uring is not available: {}",
                  std::system_category().message(-status));
    }
    // This feature identifies Linux 5.7, by which version io_uring honoured MSG_DONTWAIT.
    if ((ring_.features & IORING_FEAT_FAST_POLL) == 0) {
      io_uring_queue_exit(&ring_);
      core::raise(errc::unsupported, "io_uring is not available: it needs Linux 5.7");
    }
  }
  uring_driver(const uring_driver&) = delete;
  uring_driver& operator=(const uring_driver&) = delete;
  ~uring_driver() override { io_uring_queue_exit(&ring_); }

  void run(direction way, std::span<socket_call> calls) override {
    for (std::size_t i = 0; i < calls.size(); ++i) {
      io_uring_sqe* entry = io_uring_get_sqe(&ring_);
      if (way == direction::in) {
        io_uring_prep_recvmsg(entry, calls[i].fd, &calls[i].message, MSG_DONTWAIT);
      } else {
        io_uring_prep_sendmsg(entry, calls[i].fd, &calls[i].message, MSG_DONTWAIT | MSG_NOSIGNAL);
      }
      entry->user_data = transfer_bit | i;
    }
    for (std::size_t remaining = calls.size(); remaining > 0; remaining -= reap(calls)) submit(1);
  }

  void want(int fd, direction way) override {
    const std::uint64_t key = 2 * static_cast<std::uint64_t>(fd) + (way == direction::out ? 1 : 0);
    if (!polling_.insert(key).second) return;
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    io_uring_prep_poll_add(entry, fd, way == direction::in ? POLLIN : POLLOUT);
    entry->user_data = key;
  }

  /// The caller's `shutdown` completes the socket's polls. Those that are only queued must be
  /// submitted now, before the descriptor's number is reused.
  void forget(int /*fd*/) override { submit(0); }

  void collect(std::vector<readiness>& ready) override {
    if (io_uring_sq_ready(&ring_) > 0) submit(0);
    reap({});
    ready.insert(ready.end(), ready_.begin(), ready_.end());
    ready_.clear();
  }

  int descriptor() const noexcept override { return ring_.ring_fd; }

 private:
  /// A transfer's `user_data` is this bit and its index. A poll's is `2 * fd`, plus 1 for output.
  static constexpr std::uint64_t transfer_bit = std::uint64_t{1} << 63;

  void submit(unsigned wait_for) {
    int status = 0;
    do {
      status = io_uring_submit_and_wait(&ring_, wait_for);
    } while (status == -EINTR || status == -EAGAIN);
    if (status < 0) {
      throw exception(core::system_failure("io_uring failed", {-status, std::system_category()}));
    }
  }

  /// Empties the completion queue. Returns how many of `calls` have completed.
  std::size_t reap(std::span<socket_call> calls) {
    std::size_t ended = 0;
    io_uring_cqe* event = nullptr;
    while (io_uring_peek_cqe(&ring_, &event) == 0) {
      const std::uint64_t key = event->user_data;
      if ((key & transfer_bit) != 0) {
        calls[key & ~transfer_bit].result = event->res;
        ++ended;
      } else {
        // A failed poll is reported as ready too, so that the transport asks again. The kernel
        // cancels the polls of a thread that exits.
        polling_.erase(key);
        ready_.push_back(
            {static_cast<int>(key / 2), key % 2 == 1 ? direction::out : direction::in});
      }
      io_uring_cqe_seen(&ring_, event);
    }
    return ended;
  }

  io_uring ring_{};
  std::unordered_set<std::uint64_t> polling_;
  std::vector<readiness> ready_;
};

}  // namespace

std::unique_ptr<socket_driver> make_uring_driver(std::size_t sockets) {
  return std::make_unique<uring_driver>(sockets);
}

}  // namespace convene::link
