#include "rendezvous/job_socket.hpp"

#include <asio/local/stream_protocol.hpp>

namespace convene::rendezvous {

core::stream_endpoint job_socket(std::string_view job) {
  // A name has room for 107 bytes. This is FNV-1a, which unlike std::hash is the same in any build.
  std::uint64_t digest = 0xcbf29ce484222325;
  for (const char c : job) digest = (digest ^ static_cast<std::uint8_t>(c)) * 0x100000001b3;
  return asio::local::stream_protocol::endpoint(
      fmt::format("{}convene-job-{}-{:016x}", '\0', geteuid(), digest));
}

bool leads_to_another_user(core::stream& socket) {
  if (socket.local_endpoint().protocol().family() != AF_UNIX) return false;
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.native_handle(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 ||
         peer.uid != geteuid();
}

}  // namespace convene::rendezvous
