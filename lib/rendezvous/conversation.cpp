#include "rendezvous/conversation.hpp"

#include <fcntl.h>

#include <asio/posix/stream_descriptor.hpp>

namespace convene::rendezvous {

core::credentials credentials_for(const notice& where, std::string secret) {
  return {std::move(secret), "coordinator " + encode(where), where.meeting};
}

asio::awaitable<message> read_message(core::stream& socket, std::uint32_t version, int sender) {
  const std::string prefix = co_await core::read_exactly(socket, length_bytes);
  std::size_t length = 0;
  try {
    length = parse_length(prefix);
  } catch (const exception& e) {
    throw exception(
        error(e.code(), fmt::format("rank {} sent {}", sender, e.error().message()), {sender}));
  }
  const std::string body = co_await core::read_exactly(socket, length);
  std::optional<message> parsed = parse_message(body, version);
  if (!parsed) throw exception(malformed_message(sender));
  co_return std::move(*parsed);
}

error malformed_message(int sender) {
  return error(errc::peer_lost, fmt::format("rank {} sent a malformed message", sender), {sender});
}

error loss_of(int rank, int witness, const std::optional<core::disconnection>& verdict) {
  std::string message =
      fmt::format("rank {} was lost: its connection to rank {} closed", rank, witness);
  if (verdict && verdict->peer_is_gone) {
    message = fmt::format("rank {} was lost: {}", rank, verdict->why);
  } else if (verdict) {
    message = fmt::format("rank {} has lost contact with rank {}: {}", witness, rank, verdict->why);
  }
  return error(errc::peer_lost, std::move(message), {rank});
}

asio::awaitable<void> watch(core::lifelines& lines) {
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  core::descriptor copy(fcntl(lines.fd(), F_DUPFD_CLOEXEC, 0), "cannot watch the lifelines");
  asio::posix::stream_descriptor events(executor, copy.get());
  copy.release();
  while (true) {
    co_await events.async_wait(asio::posix::descriptor_base::wait_read);
    lines.check();
  }
}

}  // namespace convene::rendezvous
