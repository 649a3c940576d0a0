#include <sys/epoll.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <unordered_map>

#include "core/descriptor.hpp"
#include "link/socket_driver.hpp"

namespace convene::link {
namespace {

ssize_t receive_from(int fd, msghdr& message) noexcept {
  if (message.msg_iovlen > 1) return recvmsg(fd, &message, MSG_DONTWAIT);
  return recv(fd, message.msg_iov->iov_base, message.msg_iov->iov_len, MSG_DONTWAIT);
}

/// Joins short buffers first, since the kernel takes longer over a list than over one buffer.
ssize_t send_to(int fd, const msghdr& message) noexcept {
  constexpr int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
  std::array<std::byte, 2048> joined;
  std::size_t size = 0;
  for (const iovec& part : std::span(message.msg_iov, message.msg_iovlen)) {
    if (part.iov_len > joined.size() - size) return sendmsg(fd, &message, flags);
    std::memcpy(joined.data() + size, part.iov_base, part.iov_len);
    size += part.iov_len;
  }
  return send(fd, joined.data(), size, flags);
}

/// Level-triggered. From a `want` on, a socket is watched for input until `ignore_input`, and for
/// output until `collect` reports that it is writable.
class epoll_driver final : public socket_driver {
 public:
  void run(direction way, std::span<socket_call> calls) override {
    for (socket_call& call : calls) {
      call.result = way == direction::in ? receive_from(call.fd, call.message)
                                         : send_to(call.fd, call.message);
      if (call.result < 0) call.result = -errno;
    }
  }

  void want(int fd, direction way) override {
    set_interest(fd, interest_[fd] | EPOLLIN | (way == direction::out ? EPOLLOUT : 0U));
  }

  void ignore_input(int fd) override {
    if (const auto found = interest_.find(fd); found != interest_.end() && found->second == EPOLLIN)
      forget(fd);
  }

  void forget(int fd) override {
    epoll_ctl(set_.get(), EPOLL_CTL_DEL, fd, nullptr);
    interest_.erase(fd);
  }

  void collect(std::vector<readiness>& ready) override {
    std::array<epoll_event, 64> events;
    const int count = epoll_wait(set_.get(), events.data(), events.size(), 0);
    for (int i = 0; i < count; ++i) {
      const epoll_event& event = events[static_cast<std::size_t>(i)];
      const int fd = event.data.fd;
      if (event.events != EPOLLOUT) ready.push_back({fd, direction::in});  // Includes errors.
      if ((event.events & EPOLLOUT) != 0) {
        ready.push_back({fd, direction::out});
        set_interest(fd, EPOLLIN);
      }
    }
  }

  int descriptor() const noexcept override { return set_.get(); }

 private:
  void set_interest(int fd, std::uint32_t events) {
    const std::uint32_t before = std::exchange(interest_[fd], events);
    if (before == events) return;
    epoll_event event{.events = events, .data = {.fd = fd}};
    if (epoll_ctl(set_.get(), before == 0 ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, fd, &event) != 0) {
      core::raise_errno("cannot watch a TCP link");
    }
  }

  core::descriptor set_{epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll set"};
  std::unordered_map<int, std::uint32_t> interest_;
};

}  // namespace

std::unique_ptr<socket_driver> make_epoll_driver() { return std::make_unique<epoll_driver>(); }

}  // namespace convene::link
