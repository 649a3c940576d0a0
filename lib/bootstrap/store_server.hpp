#pragma once

#include "bootstrap/local_secret.hpp"
#include "bootstrap/settings.hpp"
#include "bootstrap/store.hpp"
#include "core/acceptor.hpp"

namespace convene::bootstrap {

/// Serves a new, empty store, to those whom `opts` lets in.
class store_server {
 public:
  /// Its tasks run in `tasks`.
  store_server(core::scope& tasks, core::descriptor listener, const settings& opts,
               const core::logger& log);

 private:
  asio::awaitable<void> serve(core::acceptor::pending_connection& pending);

  const core::credentials credentials_;
  const bool is_private_;
  refusal_log refusals_;
  std::shared_ptr<store> store_ = std::make_shared<store>();
  core::acceptor acceptor_;
};

}  // namespace convene::bootstrap
