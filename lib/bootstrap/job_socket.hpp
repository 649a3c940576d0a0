#pragma once

// Abstract Unix sockets, at which the ranks of a job on one host find the store when they have no
// port. Such a socket leaves no file behind, but any user can bind its name or connect to it. So a
// client checks the store with `leads_to_this_user`, and `store_server` admits clients by the same
// rules as on a port.

#include <string_view>

#include "net/socket.hpp"

namespace convene::bootstrap {

/// The address of the store of `job`, which is a `placement::job`.
net::stream_endpoint job_socket(std::string_view job);

/// Binds an abstract name that marks the listener on TCP port `port` as convene's store, for as
/// long as the descriptor is open. The descriptor is empty if the name cannot be bound.
core::descriptor make_store_marker(std::uint16_t port);
bool has_store_marker(std::uint16_t port);

/// Whether the socket's other end belongs to this user, on this host. Where a sandbox hides the
/// owners of TCP sockets, it only checks that the other end is on this host.
bool leads_to_this_user(net::stream_socket& socket);

}  // namespace convene::bootstrap
