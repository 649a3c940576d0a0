#pragma once

#include <memory>
#include <vector>

#include <convene/settings.hpp>

#include "core/descriptor.hpp"
#include "core/log.hpp"
#include "link/transport.hpp"
#include "net/keepalives.hpp"
#include "net/tls.hpp"

namespace convene::link {

struct tcp_connection {
  int peer = 0;
  core::descriptor socket;
  std::unique_ptr<net::tls_session> tls = {};  ///< Has done its handshake. Null without TLS.
};

/// `keepalives` must already guard each connection, with its peer's rank as the key. Throws
/// `exception` if `io` demands io_uring and the kernel refuses it.
std::unique_ptr<transport> make_tcp_transport(endpoint& owner,
                                              std::vector<tcp_connection> connections,
                                              net::keepalives keepalives, io_kind io,
                                              const core::logger& log);

}  // namespace convene::link
