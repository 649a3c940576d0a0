#pragma once

#include "core/gate.hpp"
#include "rendezvous/local_secret.hpp"
#include "rendezvous/meeting_place.hpp"
#include "rendezvous/store.hpp"

namespace convene::rendezvous {

/// Serves a new, empty store, to those whom `place` lets in.
class store_server {
 public:
  /// Its tasks run in `tasks`.
  store_server(core::scope& tasks, core::descriptor listener, const meeting_place& place,
               const core::logger& log);

 private:
  asio::awaitable<void> answer(core::gate::visitor& caller);

  const core::credentials credentials_;
  const bool is_private_;
  refusal_log refusals_;
  std::shared_ptr<store> store_ = std::make_shared<store>();
  core::gate gate_;
};

}  // namespace convene::rendezvous
