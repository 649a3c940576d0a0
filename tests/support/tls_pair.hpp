#pragma once

#include <memory>
#include <ostream>
#include <string>

#include "net/tls.hpp"

namespace convene::test {

inline void pass_records(net::tls_session& from, net::tls_session& to) {
  std::ostream(&to.input()) << &from.output();
}

/// Two sessions that have been through their handshake.
struct tls_pair {
  explicit tls_pair(const std::string& clients_key = std::string(32, 'k'),
                    const std::string& servers_key = std::string(32, 'k'))
      : client(std::make_unique<net::tls_session>(net::tls_session::role::client, clients_key)),
        server(std::make_unique<net::tls_session>(net::tls_session::role::server, servers_key)) {
    for (bool is_over = false; !is_over;) {
      client->handshake();
      pass_records(*client, *server);
      is_over = server->handshake();
      pass_records(*server, *client);
    }
  }

  std::unique_ptr<net::tls_session> client;
  std::unique_ptr<net::tls_session> server;
};

}  // namespace convene::test
