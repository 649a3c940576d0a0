#pragma once

#include <functional>
#include <memory>

#include "link/transport.hpp"

namespace convene::link {

/// The mailboxes of the ranks from `first` to `first + count - 1`, which are all in this process.
class local_hub;

std::shared_ptr<local_hub> make_local_hub(int first, int count);

/// Links `rank` to every rank of `hub`, itself included. `waker` ends this rank's sleep. Any rank
/// of the hub may call it, from that rank's thread and with this rank's mailbox locked.
std::unique_ptr<transport> make_local_transport(endpoint& owner, std::shared_ptr<local_hub> hub,
                                                int rank, std::function<void()> waker);

}  // namespace convene::link
