#pragma once

#include <list>
#include <set>
#include <string>
#include <vector>

#include "bootstrap/local_secret.hpp"
#include "bootstrap/message_io.hpp"
#include "net/acceptor.hpp"

namespace convene::bootstrap {

error duplicate_rank(int rank);

/// Rank 0's part in forming a group. Every rank, rank 0 too, connects to it and says who it is. It
/// checks them against each other, and sends them all the same event log: who has joined, and then
/// either that all are linked or why the bootstrap has failed.
class coordinator {
 public:
  /// Ranks must agree with `self`, and have `required`. Its tasks run in `tasks`.
  coordinator(core::scope& tasks, core::descriptor listener, member self, net::credentials required,
              std::chrono::nanoseconds liveness, const core::logger& log);

  /// Waits until every client has been sent the event log, which must have ended.
  asio::awaitable<void> finish();

  /// Once its tasks have stopped: ends the event log with `cause`, and writes what fits at once.
  void abort(const error& cause);

 private:
  struct client {
    net::secure_stream connection;
    net::keepalives::key keepalive_key = 0;
    int rank = 0;
    std::size_t bytes_sent = 0;  // Of the event log.
    bool has_joined = false;     // Until then TLS may have yet to start, so it is sent no events.
    bool linked = false;
    bool gone = false;
  };

  asio::awaitable<void> serve(net::acceptor::pending_connection& pending);
  asio::awaitable<void> read_from(client& c);
  asio::awaitable<void> write_to(client& c);
  asio::awaitable<void> welcome(client& c);
  error check_hello(const member& newcomer) const;
  error admit(const member& newcomer);
  void on_message(client& c, const message& event);
  void add_to_log(const message& event);
  void fail(const error& cause);

  core::scope& tasks_;
  const member self_;
  const net::credentials required_;
  core::notifier changed_;
  net::keepalives keepalives_;
  refusal_log refusals_;
  net::acceptor acceptor_;

  std::list<client> clients_;
  std::set<int> claimed_ranks_;  // From every `hello` so far.
  std::vector<bool> joined_;
  int expected_;  // The largest size that any rank has claimed.
  int linked_ = 0;
  std::vector<int> hosts_;
  std::string event_log_;
  bool ended_ = false;
  core::time_point linger_until_;
};

}  // namespace convene::bootstrap
