#pragma once

// Setting up a shared-memory link over an abstract Unix socket, which only a process of the same
// host and network namespace can reach. Once each end has checked the other's user and secret, the
// caller sends the memory, its doorbell and its arena, the listener answers with its own two, and
// the caller confirms. Whoever fails before that closes the socket, so both ends agree on whether
// there is a link. These functions throw `std::system_error`.

#include <string>

#include "link/shm.hpp"
#include "net/acceptor.hpp"

namespace convene::link {

/// This rank's side of the handshake.
struct shm_party {
  int rank = 0;
  int doorbell = -1;
  int arena = -1;
  std::size_t capacity = 0;
  bool single_copy = true;
};

core::descriptor listen_for_shm(const std::string& name);

asio::awaitable<shm_connection> request_shm(shm_party party, const net::credentials& own, int peer,
                                            std::string name);

/// The connection's `peer` is what the caller claims, or -1.
asio::awaitable<shm_connection> accept_shm(shm_party party, const net::credentials& own,
                                           net::acceptor::pending_connection& pending);

}  // namespace convene::link
