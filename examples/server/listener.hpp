// Rank 0's sockets: accepting, reading, writing, noticing hang-ups, and draining.

#pragma once

#include <set>

#include "engine.hpp"
#include "options.hpp"

namespace server {

class listener {
 public:
  /// Throws if the address cannot be had.
  listener(const asio::any_io_executor& executor, engine& group, options settings);

  asio::ip::tcp::endpoint endpoint() const { return acceptor_.local_endpoint(); }

  /// Accepts connections until it is cancelled. They go on without it.
  asio::awaitable<void> accept();

  /// Refuses new connections, lets each request that has begun finish, or cancels it after
  /// `drain_timeout`, and completes when all connections have ended.
  asio::awaitable<void> drain();

 private:
  class connection;

  asio::awaitable<void> serve(asio::ip::tcp::socket socket);

  engine& group_;
  options settings_;
  asio::ip::tcp::acceptor acceptor_;
  asio::steady_timer departure_;  // A wait is cancelled when a connection ends.
  std::set<connection*> connections_;
};

}  // namespace server
