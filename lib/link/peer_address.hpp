#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace convene::link {

/// What a rank's peers need in order to connect to it.
struct peer_address {
  std::string host;  ///< An IPv4 or IPv6 address.
  std::uint16_t port = 0;
  std::string socket_name;  ///< Its abstract Unix socket; empty if it offers no shared memory.
};

std::string encode(const peer_address& address);

/// Empty if `bytes` are malformed.
std::optional<peer_address> parse_peer_address(std::string_view bytes);

}  // namespace convene::link
