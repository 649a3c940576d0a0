#pragma once

// If the user gives no secret, and `security` is not `none`, rank 0 makes one up. It serves the
// secret on an abstract Unix socket, which only this host and network namespace can reach. Each end
// checks that the other is the same user, so another user can neither fetch the secret nor plant
// one by binding the socket first.

#include <cstdint>
#include <string>

#include "net/acceptor.hpp"

namespace convene::bootstrap {

class secret_server {
 public:
  /// Its coroutines run in `tasks`.
  secret_server(core::scope& tasks, std::uint64_t bootstrap_id, const core::logger& log,
                net::acceptor::on_shortage policy = net::acceptor::on_shortage::fail);

  const std::string& secret() const noexcept { return secret_; }

 private:
  asio::awaitable<void> serve(net::acceptor::pending_connection& pending);

  const std::string secret_;
  net::acceptor acceptor_;
};

/// Fetches the secret from rank 0's `secret_server`. If this user serves none on this host, returns
/// a random secret, which fails every handshake. The caller connects all the same, since a refusal
/// tells a live group on another host from a group that has ended.
asio::awaitable<std::string> fetch_secret(std::uint64_t bootstrap_id);

/// Logs the connections that a group with no secret refuses. The first is a warning, since it may
/// well be a rank's; the rest are at the level `info`.
class refusal_log {
 public:
  explicit refusal_log(core::logger log) noexcept : log_(std::move(log)) {}

  void note(net::stream_socket& socket);

 private:
  core::logger log_;
  bool has_warned_ = false;
};

}  // namespace convene::bootstrap
