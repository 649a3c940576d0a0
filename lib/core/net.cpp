#include "core/net.hpp"

#include <sys/random.h>

#include <asio/as_tuple.hpp>
#include <asio/cancel_after.hpp>
#include <asio/read.hpp>
#include <asio/write.hpp>

#include "core/failure.hpp"

namespace convene::core {

std::string to_string(const tcp::endpoint& endpoint) {
  const std::string address = endpoint.address().to_string();
  return fmt::format("{}:{}", endpoint.address().is_v6() ? "[" + address + "]" : address,
                     endpoint.port());
}

tcp::acceptor listen(const asio::any_io_executor& executor, const tcp::endpoint& endpoint) {
  tcp::acceptor listener(executor, endpoint, /*reuse_addr=*/true);
  close_on_exec(listener);
  return listener;
}

asio::awaitable<tcp::socket> accept(tcp::acceptor& listener) {
  tcp::socket socket = co_await listener.async_accept();
  close_on_exec(socket);
  asio::error_code already_reset;
  socket.set_option(tcp::no_delay(true), already_reset);
  co_return socket;
}

asio::awaitable<tcp::socket> dial(tcp::endpoint endpoint, std::chrono::seconds patience) {
  tcp::socket socket(co_await asio::this_coro::executor, endpoint.protocol());
  close_on_exec(socket);
  socket.set_option(tcp::no_delay(true));
  const auto [failed] =
      co_await socket.async_connect(endpoint, asio::cancel_after(patience, asio::as_tuple));
  if (failed == asio::error::operation_aborted) throw std::system_error(asio::error::timed_out);
  if (failed) throw std::system_error(failed);
  // Dialling a local port that nobody listens on yet can draw that same port, and succeed.
  if (socket.local_endpoint() == socket.remote_endpoint()) {
    socket.set_option(asio::socket_base::linger(true, 0));  // Frees the port at once.
    throw std::system_error(asio::error::connection_refused);
  }
  co_return socket;
}

asio::awaitable<void> write_all(tcp::socket& socket, std::string_view bytes) {
  co_await asio::async_write(socket, asio::buffer(bytes));
}

asio::awaitable<std::string> read_exactly(tcp::socket& socket, std::size_t size) {
  std::string bytes(size, '\0');
  co_await asio::async_read(socket, asio::buffer(bytes));
  co_return bytes;
}

std::uint64_t random_number() {
  std::uint64_t number = 0;
  if (getrandom(&number, sizeof number, 0) != sizeof number) raise_errno("cannot get random bytes");
  return number;
}

}  // namespace convene::core
