#pragma once

// What the kernel knows about a TCP connection.

#include <linux/inet_diag.h>

#include <chrono>
#include <cstdint>
#include <optional>

#include "core/descriptor.hpp"

namespace convene::net {

/// Whether the socket has unread bytes.
bool has_input(int socket) noexcept;

/// How many written bytes the peer's kernel has not acknowledged.
std::size_t unacknowledged(int socket) noexcept;

/// Has the kernel probe an idle connection every `interval`, and end it when `probes` in a row go
/// unanswered.
void keep_alive(int socket, std::chrono::seconds interval, int probes);

struct tcp_traffic {
  std::uint64_t bytes_received = 0;
  std::chrono::microseconds round_trip{};
  std::chrono::milliseconds idle{};     ///< Since data last came, or else since it was connected.
  std::chrono::milliseconds silence{};  ///< Since data or an acknowledgement last came.
};

tcp_traffic traffic_of(int socket) noexcept;

/// Identifies a connection by its addresses and ports, so that no descriptor is needed.
struct tcp_name {
  std::uint8_t family = 0;
  inet_diag_sockid id{};
};

tcp_name name_of(int socket) noexcept;

/// Queries the kernel about connections by `tcp_name`, through netlink, as `ss` does.
class tcp_inspector {
 public:
  tcp_inspector() noexcept;

  /// How long ago the peer last acknowledged anything. Empty if the connection has ended, or if the
  /// kernel or a sandbox does not tell.
  std::optional<std::chrono::milliseconds> silence_of(const tcp_name& name) const noexcept;

  /// Whether the kernel reports that connection, in whatever state.
  bool knows(const tcp_name& name) const noexcept { return ask(name).has_value(); }

  /// The user who owns the other end's socket, if that is on this host and still connected.
  std::optional<uid_t> peer_user_of(const tcp_name& name) const noexcept;

 private:
  struct report {
    bool is_established;  // Asked for an unknown connection, the kernel may report a listener.
    uid_t user;
    std::chrono::milliseconds silence;
  };

  std::optional<report> ask(const tcp_name& name) const noexcept;

  core::descriptor netlink_;
};

}  // namespace convene::net
