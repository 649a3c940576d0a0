#pragma once

// Setting up a shared-memory link over an abstract Unix socket, which only a process of the same
// host and network namespace can reach. The caller offers the memory and its doorbell, the listener
// answers with its doorbell, and the caller confirms. Whoever fails before that closes the socket,
// so both ends agree on whether there is a link. These functions throw `std::system_error`.

#include <cstdint>
#include <string>

#include <asio/awaitable.hpp>
#include <asio/local/stream_protocol.hpp>

#include "link/shm.hpp"

namespace convene::link {

using unix_socket = asio::local::stream_protocol::socket;
using unix_acceptor = asio::local::stream_protocol::acceptor;

/// What a caller says first, on either kind of socket.
struct greeting {
  std::uint64_t meeting = 0;  ///< The number that only the group's members know.
  std::int64_t rank = 0;
};

/// This rank's side of the handshake.
struct shm_party {
  greeting self;
  int doorbell = -1;
  std::size_t capacity = 0;
};

unix_acceptor listen_for_shm(const asio::any_io_executor& executor, const std::string& name);

asio::awaitable<shm_connection> offer_shm(shm_party party, int peer, std::string name);

asio::awaitable<shm_connection> accept_shm(shm_party party, unix_socket socket);

}  // namespace convene::link
