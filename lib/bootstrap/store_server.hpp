#pragma once

#include "bootstrap/local_secret.hpp"
#include "bootstrap/settings.hpp"
#include "bootstrap/store_table.hpp"
#include "net/acceptor.hpp"

namespace convene::bootstrap {

/// Serves a new, empty store. With a secret, it admits only clients that prove it. Without one, it
/// admits only this user's processes on this host, or anybody if `security` is `none`.
class store_server {
 public:
  /// Its coroutines run in `tasks`.
  store_server(core::scope& tasks, core::descriptor listener, const settings& opts,
               const core::logger& log);

 private:
  asio::awaitable<void> serve(net::acceptor::pending_connection& pending);

  const net::credentials credentials_;
  const bool is_private_;
  refusal_log refusals_;
  std::shared_ptr<store_table> store_ = std::make_shared<store_table>();
  net::acceptor acceptor_;
};

}  // namespace convene::bootstrap
