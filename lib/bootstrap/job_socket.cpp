#include "bootstrap/job_socket.hpp"

#include <asio/local/stream_protocol.hpp>

#include "core/codec.hpp"
#include "net/tcp_state.hpp"

namespace convene::bootstrap {
namespace {

/// Calls `action`, `bind` or `connect`, on the marker's name. Returns no descriptor on failure.
core::descriptor reach_marker(std::uint16_t port, int (*action)(int, const sockaddr*, socklen_t)) {
  const asio::local::stream_protocol::endpoint name(fmt::format("{}convene-store-{}", '\0', port));
  core::descriptor end(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (end && action(end.get(), name.data(), static_cast<socklen_t>(name.size())) != 0) end = {};
  return end;
}

}  // namespace

net::stream_endpoint job_socket(std::string_view job) {
  // The job's id is hashed, since a socket's name has room for only 107 bytes.
  return asio::local::stream_protocol::endpoint(
      fmt::format("{}convene-job-{}-{:016x}", '\0', geteuid(), core::fnv1a(job)));
}

core::descriptor make_store_marker(std::uint16_t port) {
  core::descriptor marker = reach_marker(port, ::bind);
  if (marker) shutdown(marker.get(), SHUT_RD);  // Nobody reads it, so nothing may be sent to it.
  return marker;
}
bool has_store_marker(std::uint16_t port) {
  return static_cast<bool>(reach_marker(port, ::connect));
}

bool leads_to_this_user(net::stream_socket& socket) {
  const int fd = socket.native_handle();
  if (socket.local_endpoint().protocol().family() != AF_UNIX) {
    const net::tcp_inspector kernel;
    const net::tcp_name name = net::name_of(fd);
    return kernel.knows(name) ? kernel.peer_user_of(name) == geteuid() : net::stays_on_host(fd);
  }
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

}  // namespace convene::bootstrap
