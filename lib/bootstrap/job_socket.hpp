#pragma once

// Where the ranks of a job on one host find the store when they have no port: an abstract Unix
// socket. It leaves nothing behind, but has no permissions, so each end checks the other's user.

#include <string_view>

#include "net/socket.hpp"

namespace convene::bootstrap {

/// `job` is from `placement`.
net::stream_endpoint job_socket(std::string_view job);

/// An abstract socket name, which says for as long as it is open that the TCP port's listener
/// is convene's store. It is empty if it cannot be made.
core::descriptor make_store_marker(std::uint16_t port);
bool has_store_marker(std::uint16_t port);

/// Whether the far end is this user's, on this host. Where a sandbox hides the users of TCP
/// sockets, any on this host will do.
bool leads_to_this_user(net::stream_socket& socket);

}  // namespace convene::bootstrap
