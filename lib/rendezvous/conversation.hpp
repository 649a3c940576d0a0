#pragma once

// What the two ends of a connection to the coordinator have in common.

#include "core/lifelines.hpp"
#include "core/net.hpp"
#include "rendezvous/messages.hpp"

namespace convene::rendezvous {

/// They cover the whole notice, so whoever can write to the store still cannot stand in between.
core::credentials credentials_for(const notice& where, std::string secret);

/// Reads a message from rank `sender`. Throws `exception`, naming it, if the message is too long or
/// malformed; and another `std::system_error` if the connection ends.
asio::awaitable<message> read_message(core::stream& socket, std::uint32_t version, int sender);

error malformed_message(int sender);

/// The connection from `witness` to `rank` has ended. `verdict` is that of its lifeline.
error loss_of(int rank, int witness, const std::optional<core::disconnection>& verdict);

/// Checks `lines` whenever they need it, until it is cancelled.
asio::awaitable<void> watch(core::lifelines& lines);

}  // namespace convene::rendezvous
