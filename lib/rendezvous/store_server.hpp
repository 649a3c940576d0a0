#pragma once

#include "core/net.hpp"

namespace convene::rendezvous {

/// Serves a new, empty store until it is cancelled. Run it on a strand.
asio::awaitable<void> serve_store(core::tcp::acceptor listener);

}  // namespace convene::rendezvous
