#include "reservation.hpp"

#include <netdb.h>

#include <memory>

#include "net/socket.hpp"

namespace convene::run {

// Sockets that both set SO_REUSEADDR can share a port as long as only one listens.
port_reservation::port_reservation(std::string host, std::uint16_t wanted) {
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  if (const int failed = getaddrinfo(host.c_str(), std::to_string(wanted).c_str(), &hints, &first))
    core::raise(errc::invalid_argument, "cannot find --host {}: {}", host, gai_strerror(failed));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);

  const int on = 1;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    const int made = socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    core::descriptor candidate(made);
    if (made >= 0 && setsockopt(made, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        bind(made, entry->ai_addr, entry->ai_addrlen) == 0) {
      socket_ = std::move(candidate);
      port_ = net::local_endpoint(socket_.get()).port();
      return;
    }
    if (errno != EADDRNOTAVAIL && errno != EAFNOSUPPORT) {
      core::raise_errno(wanted == 0 ? "cannot reserve a port"
                                    : fmt::format("cannot use port {}", wanted));
    }
  }
  core::raise(errc::invalid_argument, "this is node 0, but --host {} is not one of its addresses",
              host);
}

}  // namespace convene::run
