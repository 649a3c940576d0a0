#pragma once

// Sockets for forming a group. All are closed on exec. Failures throw `std::system_error`.

#include <string>
#include <string_view>

#include <asio/awaitable.hpp>
#include <asio/generic/stream_protocol.hpp>
#include <asio/ip/tcp.hpp>

#include "core/descriptor.hpp"
#include "net/handshake.hpp"

namespace convene::net {

using tcp = asio::ip::tcp;

/// A TCP or Unix socket, and its address.
using stream_socket = asio::generic::stream_protocol::socket;
using stream_endpoint = asio::generic::stream_protocol::endpoint;

/// "127.0.0.1:80" or "[::1]:80".
std::string to_string(const tcp::endpoint& endpoint);

/// A listening socket, for an `acceptor`. At `::` it takes IPv4 too.
core::descriptor listen(const stream_endpoint& endpoint);

/// Wraps a socket that is connected, or is about to be, for Asio. It sets `TCP_NODELAY`.
stream_socket adopt(const asio::any_io_executor& executor, core::descriptor socket, int family);

/// Fails with `asio::error::timed_out` if the host does not answer within `timeout`.
asio::awaitable<stream_socket> connect(stream_endpoint endpoint, std::chrono::nanoseconds timeout);

tcp::endpoint local_endpoint(int socket);
tcp::endpoint remote_endpoint(int socket);

/// Whether a TCP connection's packets never leave this host's kernel.
bool stays_on_host(int socket);

asio::awaitable<void> write_all(stream_socket& socket, std::string_view bytes);

/// Grows its buffer as bytes arrive, so a peer cannot exhaust memory by merely claiming a `size`.
asio::awaitable<std::string> read_exactly(stream_socket& socket, std::size_t size);

/// For a short or final message: writes what fits without waiting, and ignores errors.
void write_now(stream_socket& socket, std::string_view bytes) noexcept;

/// Runs the caller's side of a `handshake`, and returns its `session_key`. Throws `exception`
/// (`unauthorized`), naming the listener as `whom`, if the secrets differ; and another
/// `std::system_error` for any other failure.
asio::awaitable<std::string> authenticate(stream_socket& socket, const credentials& own,
                                          identity self, std::string whom);

/// The `unauthorized` error for a caller whose handshake with `whom` ended in `outcome`.
error refusal(handshake::status outcome, std::string_view whom);

/// The `unauthorized` error for a caller that `whom` refuses when neither was given a secret.
error refusal_without_secret(std::string_view whom);

inline constexpr std::string_view rule_without_secret =
    "with no secret, a group admits only processes of one user on rank 0's host; set "
    "CONVENE_SECRET or CONVENE_SECRET_FILE to the same long random value on every rank";

/// Throws `protocol_error`, for a peer that does not speak the protocol. `is_from_system` is true
/// of that error.
[[noreturn]] void raise_protocol_error();

/// Whether `e` has a code of the system's or Asio's, and not one of convene's `errc`.
bool is_from_system(const std::system_error& e) noexcept;

}  // namespace convene::net
