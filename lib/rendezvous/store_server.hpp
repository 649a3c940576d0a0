#pragma once

#include "core/gate.hpp"
#include "rendezvous/store.hpp"

namespace convene::rendezvous {

/// Serves a new, empty store: to anyone if `secret` is empty, else to those who prove that they
/// have it.
class store_server {
 public:
  /// Its tasks run in `tasks`.
  store_server(core::scope& tasks, core::descriptor listener, std::string secret,
               const core::logger& log);

 private:
  asio::awaitable<void> answer(core::gate::visitor& caller);

  const core::credentials credentials_;
  std::shared_ptr<store> store_ = std::make_shared<store>();
  core::gate gate_;
};

}  // namespace convene::rendezvous
