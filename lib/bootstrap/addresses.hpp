#pragma once

#include <cstdint>
#include <future>
#include <string>
#include <string_view>
#include <vector>

#include "core/clock.hpp"
#include "net/socket.hpp"

namespace convene::bootstrap {

/// Bounds one attempt to connect, far below the bootstrap's timeout: the address may be stale.
inline constexpr std::chrono::seconds connect_timeout(4);

/// Call it only in a `catch` block. Returns why a connection has failed, if another attempt may
/// succeed. Rethrows convene's own errors, which are final, and any exhaustion of a resource.
std::string reason_to_retry(const std::system_error& e);

/// Throws `exception` if `host` is neither a name nor an address. `what` names the setting.
void check_host(const std::string& host, std::string_view what);

/// Resolves a host for a caller that retries in a loop. To spare the name server, it repeats the
/// last result, even a failure, during a pause that doubles after each look-up.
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

/// Where a port that stays open listens, given `host`. A name is looked up, which blocks. The
/// result is `any_address` for no host, and for a name that leads to no address of this host or to
/// several. With `has_secret`, so it is for a name that leads to loopback here, unless that is
/// `localhost`: other hosts may resolve it differently. Throws `std::system_error`.
asio::ip::address address_to_listen_at(const std::string& host, bool has_secret);

/// `::`, or `0.0.0.0` on a host without IPv6.
asio::ip::address any_address();

/// Whether a socket can listen at `address`: one of this host's, or the unspecified address.
bool is_own(const asio::ip::address& address);

/// Unlike Asio's, this recognises an IPv4 loopback address that is mapped into IPv6.
bool is_loopback(const asio::ip::address& address);

struct interface_entry {
  std::string name;
  asio::ip::address address;
};

/// Each address of this host at which a rank could listen. Throws `exception`.
std::vector<interface_entry> list_interfaces();

/// Picks an address of the interface `name`. It prefers one that is not loopback, and then the
/// family that `prefer_v6` asks for. Throws `exception` if the interface has none.
asio::ip::address interface_address(const std::string& name, bool prefer_v6);

}  // namespace convene::bootstrap
