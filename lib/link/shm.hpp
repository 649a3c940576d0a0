#pragma once

#include <memory>
#include <vector>

#include "core/descriptor.hpp"
#include "link/arena.hpp"
#include "link/arena_window.hpp"
#include "link/segment.hpp"
#include "link/transport.hpp"

namespace convene::link {

/// A shared-memory link to one peer, as its handshake leaves it.
struct shm_connection {
  int peer = 0;
  pid_t pid = 0;  ///< The peer's process; 0 if `process_vm_readv` may not be used on it.
  segment memory;
  std::shared_ptr<arena_window> window = {};  ///< The peer's arena.
  core::descriptor socket = {};    ///< Carries only a `close_reason`, and ends with the link.
  core::descriptor doorbell = {};  ///< The eventfd that wakes the peer.
  core::descriptor process;        ///< The peer's pidfd, if any: a child can keep `socket` open.
};

/// `doorbell` is this rank's own eventfd, and `own` its arena. `connections` is not empty.
std::unique_ptr<transport> make_shm_transport(endpoint& owner, int rank, core::descriptor doorbell,
                                              std::shared_ptr<const arena> own,
                                              std::vector<shm_connection> connections);

}  // namespace convene::link
