#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "net/socket.hpp"
#include "net/tls.hpp"

namespace convene::net {

/// A TCP connection that has passed the handshake, for use while a group forms. It is in the clear
/// until `negotiate`. Failures throw: `exception` (`unauthorized`) if bytes have been altered.
class secure_stream {
 public:
  /// `key` is the handshake's `session_key`.
  secure_stream(stream_socket socket, tls_session::role own, std::string key) noexcept
      : socket_(std::move(socket)), role_(own), key_(std::move(key)) {}

  stream_socket& socket() noexcept { return socket_; }

  /// Hands the socket to the context of `executor`. No operation may be pending on it.
  void move_to(const asio::any_io_executor& executor);

  /// The key that it was made with. Derive others from it only with `hmac`.
  const std::string& key() const noexcept { return key_; }

  /// Starts TLS, unless both ends find that the connection stays on their host.
  asio::awaitable<void> negotiate();

  /// Hands the session over to a link; null without TLS. It holds no input, as none is read ahead.
  std::unique_ptr<tls_session> release_tls() noexcept { return std::move(tls_); }

  asio::awaitable<std::string> read_exactly(std::size_t size);

  /// Never waits: what the socket does not take is kept for `flush`, which also reports any error.
  void write(std::string_view bytes);
  asio::awaitable<void> flush();
  bool is_flushed() const noexcept { return unsent_.empty(); }

 private:
  asio::awaitable<void> read_record();
  void take_records();
  asio::error_code write_some() noexcept;

  stream_socket socket_;
  tls_session::role role_;
  std::string key_;
  std::unique_ptr<tls_session> tls_;
  std::string unsent_;
};

}  // namespace convene::net
