#pragma once

// What the coordinator and its clients share: keys, credentials, and reading messages.

#include "bootstrap/messages.hpp"
#include "bootstrap/settings.hpp"
#include "net/keepalives.hpp"
#include "net/secure_stream.hpp"

namespace convene::bootstrap {

/// The store's key for the group's `coordinator_address`. The store is not encrypted, so the key
/// holds only a digest of the job's and the group's names.
std::string key_of(const settings& opts);

/// The handshake's proofs cover all of `where` and the digest in its key. So whoever can write to
/// the store can neither put a relay in between, nor redirect a rank to another group. `secret` is
/// that of `opts`, or the one that rank 0 has made up.
net::credentials credentials_for(const settings& opts, const coordinator_address& where,
                                 std::string secret);

/// Reads a message from rank `sender`. Throws `exception`, naming that rank, if the message is too
/// long or malformed; and another `std::system_error` if the connection ends.
asio::awaitable<message> read_message(net::stream_socket& socket, std::uint32_t version,
                                      int sender);
asio::awaitable<message> read_message(net::secure_stream& connection, std::uint32_t version,
                                      int sender);

/// Reads up to the coordinator's `welcome` or `failed`, and throws as `read_message` does. Other
/// messages are skipped, since a coordinator of another version may send them before its `failed`.
asio::awaitable<message> read_answer_to_hello(net::secure_stream& connection,
                                              std::uint32_t version);

error malformed_message(int sender);

/// Returns the error for the ended connection from `reporter` to `rank`. Only keepalive connection
/// `id` can tell whether `rank` has gone, so this waits for its outcome. `watch` must be running.
asio::awaitable<error> loss_of(int rank, int reporter, net::keepalives& keepalives,
                               net::keepalives::key id);

/// Calls `keepalives.check()` whenever its descriptor is readable. Runs until it is cancelled.
asio::awaitable<void> watch(net::keepalives& keepalives);

}  // namespace convene::bootstrap
