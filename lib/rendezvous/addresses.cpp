#include "rendezvous/addresses.hpp"

#include <ifaddrs.h>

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

namespace convene::rendezvous {
namespace {

/// Leaves out link-local IPv6 addresses, which mean nothing on another host.
std::optional<asio::ip::address> usable_address(const sockaddr* raw) {
  if (raw == nullptr || (raw->sa_family != AF_INET && raw->sa_family != AF_INET6))
    return std::nullopt;
  core::tcp::endpoint endpoint;
  std::memcpy(endpoint.data(), raw,
              raw->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
  asio::ip::address address = endpoint.address();
  if (address.is_v6() && address.to_v6().is_link_local()) return std::nullopt;
  return address;
}

/// A lookup cannot be cancelled, and may take half a minute. Asio's would hold up a timeout, and
/// then the io_context's destructor; this one has a thread that nobody waits for.
std::future<std::vector<core::tcp::endpoint>> start_lookup(std::string host, std::uint16_t port) {
  std::packaged_task<std::vector<core::tcp::endpoint>()> lookup([host = std::move(host), port] {
    asio::io_context io;
    const auto found = core::tcp::resolver(io).resolve(host, std::to_string(port),
                                                       core::tcp::resolver::numeric_service);
    return std::vector<core::tcp::endpoint>(found.begin(), found.end());
  });
  auto answer = lookup.get_future();
  const asio::detail::signal_blocker for_the_new_thread;
  std::thread(std::move(lookup)).detach();
  return answer;
}

}  // namespace

asio::awaitable<std::vector<core::tcp::endpoint>> resolve(std::string host, std::uint16_t port) {
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  std::vector<core::tcp::endpoint> endpoints;
  asio::error_code is_name;
  const asio::ip::address address = asio::ip::make_address(host, is_name);
  if (!is_name) {
    endpoints.emplace_back(address, port);
    co_return endpoints;
  }
  auto answer = start_lookup(std::move(host), port);
  core::backoff pause;
  while (answer.wait_for(std::chrono::seconds(0)) != std::future_status::ready)
    co_await pause.wait();
  co_return answer.get();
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
  for (const auto& [owner, address] : list_interfaces()) {
    names.insert(owner);
    if (owner != name) continue;
    if (address.is_v6() == prefer_v6) return address;
    if (!found) found = address;
  }
  if (found) return *found;
  core::raise(
      errc::invalid_argument,
      "network_interface (CONVENE_INTERFACE) is \"{}\", but the interfaces with an address are: {}",
      name, fmt::join(names, ", "));
}

}  // namespace convene::rendezvous
