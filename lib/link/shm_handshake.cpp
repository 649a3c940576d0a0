#include "link/shm_handshake.hpp"

#include <sys/socket.h>

#include <array>
#include <cstring>

#include "core/net.hpp"

namespace convene::link {
namespace {

constexpr std::size_t max_descriptors = 2;

asio::local::stream_protocol::endpoint abstract_endpoint(const std::string& name) {
  return {std::string(1, '\0') + name};
}

/// One step of the handshake. It is so small that it is sent and received whole.
struct step {
  step(greeting& body, std::size_t descriptors) : part{&body, sizeof body} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = descriptors > 0 ? control.data() : nullptr;
    header.msg_controllen = descriptors > 0 ? CMSG_SPACE(descriptors * sizeof(int)) : 0;
  }

  iovec part;
  msghdr header{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(max_descriptors * sizeof(int))> control{};
};

void send_step(unix_socket& socket, greeting body, std::initializer_list<int> descriptors) {
  step message(body, descriptors.size());
  if (cmsghdr* rights = CMSG_FIRSTHDR(&message.header)) {
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(descriptors.size() * sizeof(int));
    std::memcpy(CMSG_DATA(rights), descriptors.begin(), descriptors.size() * sizeof(int));
  }
  if (sendmsg(socket.native_handle(), &message.header, MSG_DONTWAIT | MSG_NOSIGNAL) !=
      sizeof body) {
    core::raise_errno("cannot pass descriptors");
  }
}

/// Call when the socket is readable.
std::vector<core::descriptor> receive_step(unix_socket& socket, std::uint64_t meeting,
                                           greeting& body, std::size_t expected) {
  step message(body, expected);
  const ssize_t size =
      recvmsg(socket.native_handle(), &message.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  std::vector<core::descriptor> descriptors;
  const cmsghdr* rights = size > 0 ? CMSG_FIRSTHDR(&message.header) : nullptr;
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    for (std::size_t at = 0; CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(rights) + at, sizeof fd);
      descriptors.emplace_back(fd);
    }
  }
  if (size != sizeof body || body.meeting != meeting || descriptors.size() != expected) {
    core::raise(errc::backend_failure, "the peer did not complete the handshake");
  }
  return descriptors;
}

void require_same_user(unix_socket& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket.native_handle(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 ||
      peer.uid != geteuid()) {
    core::raise(errc::unauthorized, "the peer runs as another user");
  }
}

}  // namespace

unix_acceptor listen_for_shm(const asio::any_io_executor& executor, const std::string& name) {
  unix_acceptor listener(executor, abstract_endpoint(name));
  core::close_on_exec(listener);
  return listener;
}

asio::awaitable<shm_connection> offer_shm(shm_party party, int peer, std::string name) {
  unix_socket socket(co_await asio::this_coro::executor, asio::local::stream_protocol());
  core::close_on_exec(socket);
  const auto endpoint = abstract_endpoint(name);
  co_await socket.async_connect(endpoint);
  require_same_user(socket);

  core::descriptor memory = segment::create(party.capacity);
  shm_connection link{
      .peer = peer, .memory = segment(memory, party.capacity), .socket = {}, .doorbell = {}};
  send_step(socket, party.self, {memory.get(), party.doorbell});
  memory = {};

  co_await socket.async_wait(unix_socket::wait_read);
  greeting answer;
  link.doorbell = std::move(receive_step(socket, party.self.meeting, answer, 1)[0]);
  send_step(socket, party.self, {});
  link.socket = core::descriptor(socket.release());
  co_return link;
}

asio::awaitable<shm_connection> accept_shm(shm_party party, unix_socket socket) {
  core::close_on_exec(socket);
  require_same_user(socket);

  co_await socket.async_wait(unix_socket::wait_read);
  greeting caller;
  auto offered = receive_step(socket, party.self.meeting, caller, 2);
  shm_connection link{.peer = static_cast<int>(caller.rank),
                      .memory = segment(offered[0], party.capacity),
                      .socket = {},
                      .doorbell = std::move(offered[1])};
  offered.clear();
  send_step(socket, party.self, {party.doorbell});

  co_await socket.async_wait(unix_socket::wait_read);
  receive_step(socket, party.self.meeting, caller, 0);
  link.socket = core::descriptor(socket.release());
  co_return link;
}

}  // namespace convene::link
