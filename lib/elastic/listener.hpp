#pragma once

#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include <asio/io_context.hpp>

#include "bootstrap/local_secret.hpp"
#include "elastic/connection.hpp"

namespace convene::elastic {

/// An acceptor's port, and its queue of requests. A thread of its own answers the callers, because
/// on the user's executor that work would keep `run()` from ever returning, and would stop while
/// the user computes. No user's handler runs on that thread. Any thread may use the listener.
class listener {
 public:
  /// `settings` must outlive it. Throws `exception` if it cannot listen.
  explicit listener(const config& settings);
  ~listener() { close(); }

  std::uint16_t port() const noexcept { return port_; }

  /// A descriptor that is readable while `take` might return a request, or would throw.
  int ready() const noexcept { return ready_.get(); }

  /// Returns the oldest request whose caller is still there, with its socket moved to `executor`.
  /// Throws `exception` once the listener has closed or failed.
  std::optional<other_root> take(const asio::any_io_executor& executor);

  /// Returns once the port is free and the thread has ended.
  void close() noexcept;

 private:
  struct queued_request {
    other_root caller;
    core::time_point expiry;
  };

  asio::awaitable<void> run();
  asio::awaitable<void> serve(net::acceptor::pending_connection& pending);
  asio::awaitable<void> receive_request(connection caller);
  asio::awaitable<void> expire_requests();
  void dismiss_until(core::time_point expiry, const error& why);
  error check(const hello& said) const;
  bool has_room();

  const config& settings_;
  const core::logger log_;
  const std::uint64_t id_;
  const core::descriptor ready_;
  std::uint16_t port_ = 0;

  // Only the thread uses these, once it has started.
  asio::io_context io_{1};
  core::scope tasks_{io_.get_executor()};
  std::optional<bootstrap::secret_server> made_up_;
  std::optional<net::acceptor> acceptor_;
  bootstrap::refusal_log refusals_;
  std::size_t arriving_ = 0;  // Callers that have proved the secret, and are not yet in the queue.
  bool is_expiring_ = false;  // `expire_requests` is running.

  std::mutex mutex_;  // Guards `waiting_` and `ended_`, and the changes to `ready_`.
  std::deque<queued_request> waiting_;
  error ended_;

  std::once_flag closing_;
  std::thread thread_;
};

}  // namespace convene::elastic
