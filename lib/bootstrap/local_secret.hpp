#pragma once

// A group that has been given no secret has one all the same. Rank 0 makes it, and hands it out on
// an abstract Unix socket, which only this host and network namespace can reach. Each end checks
// that the other is the same user, so a stranger can neither get the secret nor supply one.

#include <cstdint>
#include <string>

#include "net/acceptor.hpp"

namespace convene::bootstrap {

class secret_server {
 public:
  /// Its tasks run in `tasks`.
  secret_server(core::scope& tasks, std::uint64_t bootstrap_id, const core::logger& log);

  const std::string& secret() const noexcept { return secret_; }

 private:
  asio::awaitable<void> serve(net::acceptor::pending_connection& pending);

  const std::string secret_;
  net::acceptor acceptor_;
};

/// If no process of this user on this host serves that group's secret, it gives a random one, with
/// which every handshake fails. That tells a live group elsewhere from one that has ended.
asio::awaitable<std::string> fetch_secret(std::uint64_t bootstrap_id);

/// Warns of the first connection that a group with no secret refuses, which may well be a rank's.
class refusal_log {
 public:
  explicit refusal_log(core::logger log) noexcept : log_(std::move(log)) {}

  void note(net::stream_socket& socket);

 private:
  core::logger log_;
  bool has_warned_ = false;
};

}  // namespace convene::bootstrap
