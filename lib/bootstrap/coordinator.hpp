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

/// The server that rank 0 runs while a group forms. Every rank, rank 0 too, connects and describes
/// itself. The coordinator checks that the ranks agree, and sends them all the same event log: who
/// has joined, and then either that all are linked or why the bootstrap has failed.
class coordinator {
 public:
  /// Ranks must match the settings in `self`, and prove `required`. Coroutines run in `tasks`.
  coordinator(core::scope& tasks, core::descriptor listener, member self, net::credentials required,
              std::chrono::nanoseconds liveness, const core::logger& log);

  /// Waits until every client has been sent the event log, and then for up to 5 s until their
  /// kernels have acknowledged it. Call it once the log has its outcome.
  asio::awaitable<void> finish();

  /// Call it after `tasks` has ended. Ends the event log with `cause`, and sends each client as
  /// much as its socket takes without waiting.
  void abort(const error& cause);

 private:
  struct client {
    net::secure_stream connection;
    net::keepalives::key keepalive_key = 0;
    int rank = 0;
    std::size_t bytes_sent = 0;  // Of the event log.
    bool has_joined = false;     // It gets no events before this, since TLS may not be up.
    bool linked = false;
    bool gone = false;  // Its connection has failed, so `finish` does not wait for it.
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
  int expected_;    // The largest group size that any rank has claimed.
  int linked_ = 0;  // How many ranks have sent `linked`.
  std::vector<int> hosts_;
  std::string event_log_;
  bool ended_ = false;             // The event log has its last event, `linked` or `failed`.
  core::time_point linger_until_;  // After a failure, `finish` awaits late ranks until then.
};

}  // namespace convene::bootstrap
