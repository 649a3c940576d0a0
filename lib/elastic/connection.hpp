#pragma once

#include <convene/config.hpp>

#include "elastic/messages.hpp"
#include "net/secure_stream.hpp"

namespace convene::elastic {

/// The authenticated connection between the two roots of a join. It carries `message`s.
class connection {
 public:
  /// `key` is the handshake's `session_key`.
  connection(net::stream_socket socket, net::tls_session::role own, std::string key);

  net::secure_stream& stream() noexcept { return stream_; }

  /// Never waits, so it is enough for a last message. Others need a `flush`.
  void write(message_type type, std::string_view body = {});
  void write(message_type type, const error& cause);

  /// Ignores the end of the connection, since the next `read` may still find the reason for it.
  asio::awaitable<void> flush();

  /// Throws `std::system_error` if the connection ends, or the body has over `most` bytes.
  asio::awaitable<message> read(std::size_t most = max_body_bytes);

  /// Whether the other end has closed, which is so even if there are messages left to read.
  bool has_ended() noexcept;

 private:
  net::secure_stream stream_;
};

/// A connection, and what the root at its other end has said about its group.
struct other_root {
  elastic::connection connection;
  group_summary group;
};

/// Whether `settings` admit only this user on this host: security is on, with no secret.
bool is_private(const config& settings) noexcept;

/// What the two ends prove. `made_up` is the acceptor's own secret if `is_private`.
net::credentials credentials_for(const config& settings, std::uint64_t id, std::string made_up);

/// The error in a `failed` or a `retry`, without its ranks, which are the other group's. For any
/// other message it throws as for a peer that breaks the protocol.
error error_in(const message& received);

/// Returns the parsed value, or throws as for a peer that breaks the protocol.
template <class T>
T require_valid(std::optional<T> parsed) {
  if (!parsed) net::raise_protocol_error();
  return std::move(*parsed);
}

}  // namespace convene::elastic
