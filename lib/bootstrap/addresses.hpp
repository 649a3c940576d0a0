#pragma once

#include <cstdint>
#include <future>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/clock.hpp"
#include "net/socket.hpp"

namespace convene::bootstrap {

/// An address may be stale and its host gone, so one try times out long before the bootstrap does.
inline constexpr std::chrono::seconds connect_timeout(4);

/// For a `catch` block: a failed connection is worth another try, and this says why it has failed.
/// It rethrows our own errors, which are final, and running out of something.
std::string reason_to_retry(const std::system_error& e);

/// Throws `exception`, which calls it `what`, if `host` can be neither a name nor an address.
void check_host(const std::string& host, std::string_view what);

/// Looks a host up for a caller that keeps trying, and spares the name server: the pause between
/// look-ups grows, and until it is over the last answer stands.
class host_resolver {
 public:
  /// `host` is a name or an address; an IPv6 address may be in brackets.
  host_resolver(std::string host, std::uint16_t port) : host_(std::move(host)), port_(port) {}

  /// IPv4 comes first, so that hosts that have both kinds choose alike. Throws `std::system_error`.
  asio::awaitable<std::vector<net::tcp::endpoint>> resolve();

 private:
  std::string host_;
  std::uint16_t port_;
  std::shared_future<std::vector<net::tcp::endpoint>> answer_;
  std::chrono::milliseconds pause_{50};
  core::time_point next_lookup_;
};

/// `::`, or `0.0.0.0` on a host without IPv6.
asio::ip::address any_address();

/// Whether `address` is one of this host's, or unspecified, and can be listened at.
bool is_own(const asio::ip::address& address);

bool is_loopback(const asio::ip::address& address);

struct interface_entry {
  std::string name;
  asio::ip::address address;
};

/// Each address of this host at which a rank could listen. Throws `exception`.
std::vector<interface_entry> list_interfaces();

/// An address of the interface: not a loopback one, and of the preferred family, if it has such.
/// Throws `exception`.
asio::ip::address interface_address(const std::string& name, bool prefer_v6);

}  // namespace convene::bootstrap
