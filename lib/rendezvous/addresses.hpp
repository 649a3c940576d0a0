#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/net.hpp"

namespace convene::rendezvous {

/// `host` is a name or an address; an IPv6 address may be in brackets. Throws `std::system_error`.
asio::awaitable<std::vector<core::tcp::endpoint>> resolve(std::string host, std::uint16_t port);

bool is_loopback(const asio::ip::address& address);

struct interface_entry {
  std::string name;
  asio::ip::address address;
};

/// Each address of this host at which a rank could listen. Throws `exception`.
std::vector<interface_entry> list_interfaces();

/// An address of the interface, of the preferred family if it has one. Throws `exception`.
asio::ip::address interface_address(const std::string& name, bool prefer_v6);

}  // namespace convene::rendezvous
