#pragma once

#include <string>
#include <vector>

#include "bootstrap/addresses.hpp"
#include "elastic/connection.hpp"

namespace convene::elastic {

struct host_and_port {
  std::string host;
  std::uint16_t port = 0;
};

/// Parses `where.host` as a list of acceptors, whose port is `where.port` unless they give one.
/// Throws `exception` (`invalid_argument`).
std::vector<host_and_port> parse_acceptors(const config& where);

/// The root of a `join`, until some group has taken its request up.
class caller {
 public:
  /// `where` must outlive it. Throws as `parse_acceptors` does.
  caller(const config& where, group_summary own);

  /// Tries the acceptors in turn, for ever. Throws `exception` if one refuses for good.
  asio::awaitable<other_root> call();

  /// What it has found at each acceptor, for a timeout's message.
  std::string status() const;

 private:
  struct target {
    host_and_port where;
    bootstrap::host_resolver resolver;
    std::string finding = "it has not been tried";
  };

  asio::awaitable<bool> try_endpoint(target& t, net::tcp::endpoint endpoint);
  asio::awaitable<void> introduce(net::tcp::endpoint endpoint, std::optional<connection>& made,
                                  std::string& finding) const;

  const config& where_;
  const group_summary own_;
  std::vector<target> targets_;
  std::optional<other_root> found_;
};

}  // namespace convene::elastic
