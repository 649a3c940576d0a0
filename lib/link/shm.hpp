#pragma once

#include <memory>
#include <vector>

#include "core/descriptor.hpp"
#include "link/arena.hpp"
#include "link/arena_window.hpp"
#include "link/segment.hpp"
#include "link/transport.hpp"

namespace convene::link {

struct shm_connection {
  int peer = 0;
  pid_t pid = 0;  ///< 0 if `process_vm_readv` may not read its memory.
  segment memory;
  std::shared_ptr<arena_window> window;
  core::descriptor socket;    ///< Carries only the reason for closing, and ends with the peer.
  core::descriptor doorbell;  ///< The eventfd that wakes the peer.
  core::descriptor process;   ///< A pidfd, since a forked child holds `socket` open. May be empty.
};

/// `doorbell` is this rank's own eventfd, and `own` its arena. `connections` is not empty.
std::unique_ptr<transport> make_shm_transport(endpoint& owner, int rank, core::descriptor doorbell,
                                              std::shared_ptr<const arena> own,
                                              std::vector<shm_connection> connections);

}  // namespace convene::link
