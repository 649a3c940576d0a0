#pragma once

// What the two ends of a connection to the coordinator have in common.

#include "bootstrap/messages.hpp"
#include "bootstrap/settings.hpp"
#include "net/keepalives.hpp"
#include "net/secure_stream.hpp"

namespace convene::bootstrap {

/// The store's key for the group's `coordinator_address`. The store is in the clear, so the key
/// names neither the job nor the group.
std::string key_of(const settings& opts);

/// The credentials cover all of `where` and its key, so whoever can write to the store can neither
/// stand in between, nor send a rank to another group. `secret` is that of `opts`, or the one that
/// rank 0 has made up.
net::credentials credentials_for(const settings& opts, const coordinator_address& where,
                                 std::string secret);

/// Reads a message from rank `sender`. Throws `exception`, naming it, if the message is too long or
/// malformed; and another `std::system_error` if the connection ends.
asio::awaitable<message> read_message(net::stream_socket& socket, std::uint32_t version,
                                      int sender);
asio::awaitable<message> read_message(net::secure_stream& connection, std::uint32_t version,
                                      int sender);

/// Reads up to the coordinator's `welcome` or `failed`, and throws as `read_message` does. Other
/// messages are skipped, since a coordinator of another version may send them before it says so.
asio::awaitable<message> read_answer_to_hello(net::secure_stream& connection,
                                              std::uint32_t version);

error malformed_message(int sender);

/// Why the connection from `reporter` to `rank` has ended. Only keepalive connection `id` can tell
/// whether that rank has gone, so this waits for its outcome. `watch` must be running.
asio::awaitable<error> loss_of(int rank, int reporter, net::keepalives& keepalives,
                               net::keepalives::key id);

/// Checks `keepalives` whenever they need it, until it is cancelled.
asio::awaitable<void> watch(net::keepalives& keepalives);

}  // namespace convene::bootstrap
