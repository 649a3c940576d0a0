#include "bootstrap/addresses.hpp"

#include <ifaddrs.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <memory>
#include <optional>
#include <set>
#include <thread>

#include <asio/detail/signal_blocker.hpp>
#include <asio/io_context.hpp>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/failure.hpp"
#include "core/scope.hpp"

namespace convene::bootstrap {
namespace {

/// Empty unless `raw` is an IP address. Link-local IPv6 is left out: other hosts cannot use it.
std::optional<asio::ip::address> usable_address(const sockaddr* raw) {
  if (raw == nullptr || (raw->sa_family != AF_INET && raw->sa_family != AF_INET6))
    return std::nullopt;
  net::tcp::endpoint endpoint;
  std::memcpy(endpoint.data(), raw,
              raw->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
  asio::ip::address address = endpoint.address();
  if (address.is_v6() && address.to_v6().is_link_local()) return std::nullopt;
  return address;
}

/// A look-up cannot be cancelled, and may take half a minute. Asio's asynchronous resolver would
/// delay a timeout, and then the `io_context`'s destructor, so this uses a detached thread.
std::future<std::vector<net::tcp::endpoint>> start_lookup(std::string host, std::uint16_t port) {
  std::packaged_task<std::vector<net::tcp::endpoint>()> lookup([host = std::move(host), port] {
    asio::io_context io;
    const auto found = net::tcp::resolver(io).resolve(host, std::to_string(port),
                                                      net::tcp::resolver::numeric_service);
    std::vector<net::tcp::endpoint> endpoints;
    for (const bool v4 : {true, false}) {
      for (const auto& entry : found) {
        if (entry.endpoint().address().is_v4() == v4) endpoints.push_back(entry.endpoint());
      }
    }
    return endpoints;
  });
  auto answer = lookup.get_future();
  const asio::detail::signal_blocker for_the_new_thread;
  std::thread(std::move(lookup)).detach();
  return answer;
}

std::optional<asio::ip::address> parse_address(std::string host) {
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  asio::error_code is_name;
  const asio::ip::address address = asio::ip::make_address(host, is_name);
  return is_name ? std::nullopt : std::optional(address);
}

}  // namespace

std::string reason_to_retry(const std::system_error& e) {
  if (!net::is_from_system(e) || core::system_failure({}, e.code()) == errc::limit_exceeded) throw;
  return e.code().message();
}

void check_host(const std::string& host, std::string_view what) {
  if (parse_address(host)) return;
  const auto is_of_a_name = [](char c) {
    return (c >= '0' && c <= '9') || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z') || c == '-' ||
           c == '.' || c == '_';
  };
  const char* fault = nullptr;
  if (host.find_first_of("\"'") != std::string::npos) {
    fault = "leave out the quotes";
  } else if (host.find("://") != std::string::npos) {
    fault = "it is a URL; give only the host, and the port in MASTER_PORT";
  } else if (host.find(':') != std::string::npos) {
    fault = "give only the host, and the port in MASTER_PORT";
  } else if (!std::ranges::all_of(host, is_of_a_name)) {
    fault = "give one host, with only letters, digits, dots and hyphens in its name";
  }
  if (fault != nullptr)
    core::raise(errc::invalid_argument, "{} is \"{}\", which is no name or address: {}", what, host,
                fault);
}

asio::awaitable<std::vector<net::tcp::endpoint>> host_resolver::resolve() {
  constexpr std::chrono::milliseconds longest_pause(2000);
  if (const auto address = parse_address(host_))
    co_return std::vector<net::tcp::endpoint>(1, net::tcp::endpoint(*address, port_));
  if (core::clock::now() >= next_lookup_) {
    answer_ = start_lookup(host_, port_).share();
    core::backoff poll;
    while (answer_.wait_for(std::chrono::seconds(0)) != std::future_status::ready)
      co_await poll.wait();
    next_lookup_ = core::clock::now() + std::exchange(pause_, std::min(2 * pause_, longest_pause));
  }
  co_return answer_.get();
}

asio::ip::address address_to_listen_at(const std::string& host, bool has_secret) {
  if (host.empty()) return any_address();
  if (const auto address = parse_address(host)) return *address;
  const std::vector<net::tcp::endpoint> found = start_lookup(host, 0).get();
  const asio::ip::address first = found.at(0).address();
  if (is_loopback(first)) return has_secret && host != "localhost" ? any_address() : first;
  return found.size() == 1 && is_own(first) ? first : any_address();
}

asio::ip::address any_address() {
  const asio::ip::address both = asio::ip::address_v6::any();
  return is_own(both) ? both : asio::ip::address_v4::any();
}

bool is_own(const asio::ip::address& address) {
  // `bind` alone is no proof: with the sysctl ip_nonlocal_bind, any address can be bound.
  if (!address.is_unspecified() && !is_loopback(address)) {
    const std::vector<interface_entry> all = list_interfaces();
    if (std::ranges::find(all, address, &interface_entry::address) == all.end()) return false;
  }
  const net::tcp::endpoint endpoint(address, 0);
  const core::descriptor probe(socket(endpoint.protocol().family(), SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!probe && errno != EAFNOSUPPORT) core::raise_errno("cannot open a socket");
  return probe && bind(probe.get(), endpoint.data(), static_cast<socklen_t>(endpoint.size())) == 0;
}

bool is_loopback(const asio::ip::address& address) {
  if (address.is_v4() || !address.to_v6().is_v4_mapped()) return address.is_loopback();
  return asio::ip::make_address_v4(asio::ip::v4_mapped, address.to_v6()).is_loopback();
}

std::vector<interface_entry> list_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) core::raise_errno("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<interface_entry> all;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (const auto address = usable_address(entry->ifa_addr))
      all.push_back({entry->ifa_name, *address});
  }
  return all;
}

asio::ip::address interface_address(const std::string& name, bool prefer_v6) {
  std::optional<asio::ip::address> found;
  std::set<std::string> names;
  const auto score = [prefer_v6](const asio::ip::address& address) {
    return std::pair(!is_loopback(address), address.is_v6() == prefer_v6);
  };
  for (const auto& [owner, address] : list_interfaces()) {
    names.insert(owner);
    if (owner == name && (!found || score(address) > score(*found))) found = address;
  }
  if (found) return *found;
  core::raise(
      errc::invalid_argument,
      "network_interface (CONVENE_INTERFACE) is \"{}\", but the interfaces with an address are: {}",
      name, fmt::join(names, ", "));
}

}  // namespace convene::bootstrap
