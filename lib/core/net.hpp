#pragma once

// Sockets for setting a group up. They are closed on exec, and what fails throws.

#include <fcntl.h>

#include <string>
#include <string_view>

#include <asio/awaitable.hpp>
#include <asio/ip/tcp.hpp>

namespace convene::core {

using tcp = asio::ip::tcp;

template <class Socket>
void close_on_exec(Socket& socket) noexcept {
  fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
}

/// "127.0.0.1:80" or "[::1]:80".
std::string to_string(const tcp::endpoint& endpoint);

tcp::acceptor listen(const asio::any_io_executor& executor, const tcp::endpoint& endpoint);
asio::awaitable<tcp::socket> accept(tcp::acceptor& listener);
asio::awaitable<tcp::socket> dial(tcp::endpoint endpoint, std::chrono::seconds patience);

asio::awaitable<void> write_all(tcp::socket& socket, std::string_view bytes);
asio::awaitable<std::string> read_exactly(tcp::socket& socket, std::size_t size);

/// A number that no other process can guess.
std::uint64_t random_number();

}  // namespace convene::core
