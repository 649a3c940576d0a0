#include "elastic/connection.hpp"

#include <poll.h>

#include "core/codec.hpp"
#include "net/tcp_state.hpp"

namespace convene::elastic {
namespace {

// A request may wait for minutes and send nothing, so only probes notice a host that has gone.
constexpr std::chrono::seconds probe_interval(2);
constexpr int probes = 5;

constexpr std::size_t head_bytes = sizeof(std::uint32_t) + sizeof(message_type);

}  // namespace

connection::connection(net::stream_socket socket, net::tls_session::role own, std::string key)
    : stream_(std::move(socket), own, std::move(key)) {
  net::keep_alive(stream_.socket().native_handle(), probe_interval, probes);
}

void connection::write(message_type type, std::string_view body) {
  stream_.write(
      core::encoder().put(static_cast<std::uint32_t>(body.size())).put(type).append(body).bytes());
}

void connection::write(message_type type, const error& cause) { write(type, core::encoded(cause)); }

asio::awaitable<void> connection::flush() try {
  co_await stream_.flush();
} catch (const std::system_error& e) {
  if (e.code() == asio::error::operation_aborted) throw;
}

asio::awaitable<message> connection::read(std::size_t most) {
  const std::string head = co_await stream_.read_exactly(head_bytes);
  core::decoder in(head);
  const auto length = in.get<std::uint32_t>();
  if (length > most) net::raise_protocol_error();
  message received{.type = in.get<message_type>(), .body = {}};
  received.body = co_await stream_.read_exactly(length);
  co_return received;
}

bool connection::has_ended() noexcept {
  pollfd watched{.fd = stream_.socket().native_handle(), .events = POLLRDHUP, .revents = 0};
  return poll(&watched, 1, 0) > 0;
}

bool is_private(const config& settings) noexcept {
  return settings.secret.empty() && settings.security != security_kind::none;
}

net::credentials credentials_for(const config& settings, std::uint64_t id, std::string made_up) {
  if (is_private(settings)) return {std::move(made_up), "acceptor", id, true};
  return {settings.security == security_kind::none ? "" : settings.secret, "acceptor", id, false};
}

error error_in(const message& received) {
  const error cause = core::decoder(received.body).get_error();
  if (!cause || (received.type != message_type::failed && received.type != message_type::retry))
    net::raise_protocol_error();
  return error(cause.code(), std::string(cause.message()));
}

}  // namespace convene::elastic
