#include "net/socket.hpp"

#include <asio/as_tuple.hpp>
#include <asio/cancel_after.hpp>
#include <asio/read.hpp>
#include <asio/write.hpp>

#include "core/failure.hpp"
#include "core/random.hpp"

namespace convene::net {
namespace {

void check(int result) {
  if (result < 0) throw std::system_error(asio::error_code(errno, asio::system_category()));
}

/// Sets close-on-exec atomically. With Asio's `open`, another thread could fork before it was set.
core::descriptor open_socket(int family) {
  const int fd = ::socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  check(fd);
  return core::descriptor(fd);
}

/// `ask` is `getsockname` or `getpeername`. An IPv4-mapped address is returned as plain IPv4.
tcp::endpoint endpoint_of(int socket, int (*ask)(int, sockaddr*, socklen_t*)) {
  tcp::endpoint endpoint;
  auto size = static_cast<socklen_t>(endpoint.capacity());
  check(ask(socket, endpoint.data(), &size));
  if (const asio::ip::address a = endpoint.address(); a.is_v6() && a.to_v6().is_v4_mapped())
    endpoint.address(asio::ip::make_address_v4(asio::ip::v4_mapped, a.to_v6()));
  return endpoint;
}

}  // namespace

std::string to_string(const tcp::endpoint& endpoint) {
  const std::string address = endpoint.address().to_string();
  return fmt::format("{}:{}", endpoint.address().is_v6() ? "[" + address + "]" : address,
                     endpoint.port());
}

core::descriptor listen(const stream_endpoint& endpoint) {
  core::descriptor listener = open_socket(endpoint.protocol().family());
  const int on = 1;
  check(setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on));
  const int off = 0;
  if (endpoint.protocol().family() == AF_INET6)
    check(setsockopt(listener.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off));
  // NOLINTNEXTLINE(clang-analyzer-unix.StdCLibraryFunctions): `open_socket` has checked it.
  check(bind(listener.get(), endpoint.data(), static_cast<socklen_t>(endpoint.size())));
  check(::listen(listener.get(), SOMAXCONN));
  return listener;
}

stream_socket adopt(const asio::any_io_executor& executor, core::descriptor socket, int family) {
  stream_socket adopted(executor, {family, 0}, socket.get());
  socket.release();
  asio::error_code already_reset;
  if (family != AF_UNIX) adopted.set_option(tcp::no_delay(true), already_reset);
  return adopted;
}

asio::awaitable<stream_socket> connect(stream_endpoint endpoint, std::chrono::nanoseconds timeout) {
  const int family = endpoint.protocol().family();
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  stream_socket socket = adopt(executor, open_socket(family), family);
  const auto [failed] =
      co_await socket.async_connect(endpoint, asio::cancel_after(timeout, asio::as_tuple));
  if (failed == asio::error::operation_aborted) throw std::system_error(asio::error::timed_out);
  if (failed) throw std::system_error(failed);
  // If nothing listens on a local port yet, the kernel may pick that port as the source, and
  // connect the socket to itself.
  if (socket.local_endpoint() == socket.remote_endpoint()) {
    socket.set_option(asio::socket_base::linger(true, 0));  // Frees the port at once.
    throw std::system_error(asio::error::connection_refused);
  }
  co_return socket;
}

tcp::endpoint local_endpoint(int socket) { return endpoint_of(socket, getsockname); }
tcp::endpoint remote_endpoint(int socket) { return endpoint_of(socket, getpeername); }

bool stays_on_host(int socket) {
  const asio::ip::address far = remote_endpoint(socket).address();
  return far.is_loopback() || far == local_endpoint(socket).address();
}

asio::awaitable<void> write_all(stream_socket& socket, std::string_view bytes) {
  co_await asio::async_write(socket, asio::buffer(bytes));
}

asio::awaitable<std::string> read_exactly(stream_socket& socket, std::size_t size) {
  constexpr std::size_t piece = std::size_t{64} << 10;
  std::string bytes;
  while (bytes.size() < size) {
    const std::size_t have = bytes.size();
    bytes.resize(std::min(size, have + piece));
    co_await asio::async_read(socket, asio::buffer(bytes) + have);
  }
  co_return bytes;
}

void write_now(stream_socket& socket, std::string_view bytes) noexcept {
  if (socket.is_open() && !bytes.empty())
    send(socket.native_handle(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

asio::awaitable<std::string> authenticate(stream_socket& socket, const credentials& own,
                                          identity self, std::string whom) {
  handshake exchange(own, core::random_value<nonce>(), self);
  while (exchange.wanted() > 0) {
    const std::string output = exchange.take_output();
    co_await write_all(socket, output);
    const std::string input = co_await read_exactly(socket, exchange.wanted());
    exchange.receive(input);
  }
  if (exchange.state() == handshake::status::unrecognised) raise_protocol_error();
  if (exchange.state() == handshake::status::proved) co_return exchange.session_key();
  if (exchange.state() == handshake::status::wrong_secret && !own.was_given_secret())
    throw exception(refusal_without_secret(whom));
  throw exception(refusal(exchange.state(), whom));
}

error refusal_without_secret(std::string_view whom) {
  return core::failure(
      errc::unauthorized,
      "{} does not admit this rank: {}. Also check that CONVENE_SECURITY is the same on "
      "all, and that no other job is using this port",
      whom, rule_without_secret);
}

error refusal(handshake::status outcome, std::string_view whom) {
  const char* finding = "has a different secret from this rank's";
  if (outcome == handshake::status::secret_only_here)
    finding = "has no secret, but this rank has one";
  if (outcome == handshake::status::secret_only_there)
    finding = "has a secret, but this rank has none";
  return core::failure(
      errc::unauthorized,
      "{} {}; check that every rank has the same CONVENE_SECRET (config::secret) and "
      "CONVENE_SECURITY, and that no other job, or earlier run of this one, is using "
      "this port",
      whom, finding);
}

void raise_protocol_error() {
  throw std::system_error(std::make_error_code(std::errc::protocol_error));
}

bool is_from_system(const std::system_error& e) noexcept {
  return e.code().category() != error_category();
}

}  // namespace convene::net
