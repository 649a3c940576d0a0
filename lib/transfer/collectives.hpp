#pragma once

#include "transfer/composed.hpp"

namespace convene::transfer {

// As `detail::start`, for the kinds that are collectives.
void start_broadcast(detail::comm_handle& comm, detail::transfer_call& call,
                     const asio::cancellation_slot& slot);
void start_allocating(detail::comm_handle& comm, detail::transfer_call& call,
                      const asio::cancellation_slot& slot);

}  // namespace convene::transfer
