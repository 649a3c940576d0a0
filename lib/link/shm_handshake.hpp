#pragma once

// Sets up a shared-memory link over an abstract Unix socket, which only a process of the same host
// and network namespace can reach. Each end first checks the other's user and secret. Then the
// connecting rank sends the segment, its doorbell and its arena; the listener answers with its own
// doorbell and arena; and the connecting rank confirms. An end that fails before then closes the
// socket, so both agree on whether there is a link. These functions throw `std::system_error`.

#include <string>

#include "link/shm.hpp"
#include "net/acceptor.hpp"

namespace convene::link {

/// What this rank brings to the handshake. It does not own the two descriptors.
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

/// The listener's side. The result's `peer` is the rank that the other end claims to be, or -1 if
/// that does not fit an `int`. The caller must validate it.
asio::awaitable<shm_connection> accept_shm(shm_party party, const net::credentials& own,
                                           net::acceptor::pending_connection& pending);

}  // namespace convene::link
