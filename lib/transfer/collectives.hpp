#pragma once

#include "transfer/script.hpp"

namespace convene::transfer {

// As `detail::start`, for the kinds that are collectives.
void start_broadcast(detail::membership& group, detail::transfer_call& call,
                     const asio::cancellation_slot& slot);
void start_allocating(detail::membership& group, detail::transfer_call& call,
                      const asio::cancellation_slot& slot);

}  // namespace convene::transfer
