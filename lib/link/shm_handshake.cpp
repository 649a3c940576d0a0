#include "link/shm_handshake.hpp"

#include <sys/socket.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include <asio/local/stream_protocol.hpp>

namespace convene::link {
namespace {

constexpr std::size_t max_descriptors = 3;
// A user may have only `ulimit -n` descriptors in flight, which 64 ranks that link at once exceed.
constexpr auto descriptor_retry_time = std::chrono::seconds(10);

net::stream_endpoint abstract_endpoint(const std::string& name) {
  return asio::local::stream_protocol::endpoint(std::string(1, '\0') + name);
}

/// One message of the handshake. Its body is the sender's own number for the last descriptor that
/// it passes, with which the receiver can reopen that file through /proc.
struct step {
  explicit step(std::size_t descriptors) {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = descriptors > 0 ? control.data() : nullptr;
    header.msg_controllen = descriptors > 0 ? CMSG_SPACE(descriptors * sizeof(int)) : 0;
  }

  int body = -1;
  iovec part{&body, sizeof body};
  msghdr header{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(max_descriptors * sizeof(int))> control{};
};

asio::awaitable<void> send_step(net::stream_socket& socket, std::span<const int> descriptors) {
  const std::size_t count = descriptors.size();
  step message(count);
  if (cmsghdr* rights = CMSG_FIRSTHDR(&message.header)) {
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(count * sizeof(int));
    std::memcpy(CMSG_DATA(rights), descriptors.data(), count * sizeof(int));
    message.body = descriptors.back();
  }
  const core::time_point deadline = core::clock::now() + descriptor_retry_time;
  core::backoff pause;
  while (sendmsg(socket.native_handle(), &message.header, MSG_DONTWAIT | MSG_NOSIGNAL) < 0) {
    if (errno != ETOOMANYREFS || core::clock::now() >= deadline)
      core::raise_errno("cannot pass descriptors");
    co_await pause.wait();
  }
}

struct received_step {
  /// Makes a window on the step's last descriptor, which is the arena of process `sender`.
  std::shared_ptr<arena_window> window_on(pid_t sender) const {
    return std::make_shared<arena_window>(descriptors.back(),
                                          fmt::format("/proc/{}/fd/{}", sender, senders_number));
  }

  std::vector<core::descriptor> descriptors;
  int senders_number = -1;
};

asio::awaitable<received_step> receive_step(net::stream_socket& socket, std::size_t expected) {
  step message(expected);
  ssize_t size = 0;
  do {
    co_await socket.async_wait(net::stream_socket::wait_read);
    size = recvmsg(socket.native_handle(), &message.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  } while (size < 0 && errno == EAGAIN);
  received_step got;
  got.senders_number = message.body;
  const cmsghdr* rights = size > 0 ? CMSG_FIRSTHDR(&message.header) : nullptr;
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    for (std::size_t at = 0; CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(rights) + at, sizeof fd);
      got.descriptors.emplace_back(fd);
    }
  }
  if (size != sizeof message.body || got.descriptors.size() != expected) {
    core::raise(errc::backend_failure, "the peer did not complete the handshake");
  }
  co_return got;
}

/// Throws if the peer runs as another user. Returns its process id, or 0 if the peer is not visible
/// in this PID namespace.
pid_t require_same_user(net::stream_socket& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket.native_handle(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 ||
      peer.uid != geteuid()) {
    core::raise(errc::unauthorized, "the peer runs as another user");
  }
  return peer.pid;
}

/// Returns the peer's pidfd; empty if the kernel or a sandbox allows neither way to get one. The
/// peer sends another message after this call, which proves that `pid` had not been reused.
core::descriptor open_process(net::stream_socket& socket, pid_t pid) {
  constexpr int so_peerpidfd = 77;  // From Linux 6.5. It also works between PID namespaces.
  int fd = static_cast<int>(syscall(SYS_pidfd_open, pid, 0));
  socklen_t size = sizeof fd;
  if (fd < 0 && getsockopt(socket.native_handle(), SOL_SOCKET, so_peerpidfd, &fd, &size) != 0 &&
      (errno == EMFILE || errno == ENFILE)) {
    core::raise_errno("cannot watch a process");
  }
  return core::descriptor(fd);
}

}  // namespace

core::descriptor listen_for_shm(const std::string& name) {
  return net::listen(abstract_endpoint(name));
}

asio::awaitable<shm_connection> request_shm(shm_party party, const net::credentials& own, int peer,
                                            std::string name) {
  net::stream_socket socket =
      co_await net::connect(abstract_endpoint(name), std::chrono::seconds(10));
  const pid_t pid = require_same_user(socket);
  core::descriptor process = open_process(socket, pid);
  const net::identity self{.caller = static_cast<std::uint64_t>(party.rank)};
  co_await net::authenticate(socket, own, self, fmt::format("rank {}", peer));

  core::descriptor memory = segment::create(party.capacity);
  shm_connection link{.peer = peer,
                      .pid = party.single_copy ? pid : 0,
                      .memory = segment(memory, party.capacity),
                      .process = std::move(process)};
  const std::array offered{memory.get(), party.doorbell, party.arena};
  co_await send_step(socket, offered);
  memory = {};

  received_step answer = co_await receive_step(socket, 2);
  link.doorbell = std::move(answer.descriptors[0]);
  link.window = answer.window_on(pid);
  answer.descriptors.clear();
  co_await send_step(socket, {});
  link.socket = core::descriptor(socket.release());
  co_return link;
}

asio::awaitable<shm_connection> accept_shm(shm_party party, const net::credentials& own,
                                           net::acceptor::pending_connection& pending) {
  const pid_t pid = require_same_user(pending.socket());
  const net::handshake proved = co_await pending.challenge(own);
  const net::identity who = proved.caller();
  net::stream_socket socket = pending.admit();
  core::descriptor process = open_process(socket, pid);

  received_step offered = co_await receive_step(socket, 3);
  shm_connection link{.peer = std::in_range<int>(who.caller) ? static_cast<int>(who.caller) : -1,
                      .pid = party.single_copy ? pid : 0,
                      .memory = segment(offered.descriptors[0], party.capacity),
                      .window = offered.window_on(pid),
                      .doorbell = std::move(offered.descriptors[1]),
                      .process = std::move(process)};
  offered.descriptors.clear();
  const std::array answer{party.doorbell, party.arena};
  co_await send_step(socket, answer);
  co_await receive_step(socket, 0);
  link.socket = core::descriptor(socket.release());
  co_return link;
}

}  // namespace convene::link
