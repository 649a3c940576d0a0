#include "rendezvous/messages.hpp"

#include <sys/socket.h>

namespace convene::rendezvous {

void encode(core::encoder& out, const member& m) {
  out.put(m.version).put(m.rank).put(m.size).put(m.terms).put(m.address);
}

member decode_member(core::decoder& in) {
  return {.version = in.get<std::uint32_t>(),
          .rank = in.get<int>(),
          .size = in.get<int>(),
          .terms = std::string(in.get_string()),
          .address = std::string(in.get_string())};
}

std::string frame(const core::encoder& message) {
  return core::encoder().put(static_cast<std::uint32_t>(message.bytes().size())).bytes() +
         message.bytes();
}

asio::awaitable<std::string> read_message(core::tcp::socket& socket) {
  const std::string prefix = co_await core::read_exactly(socket, sizeof(std::uint32_t));
  const auto size = core::decoder(prefix).get<std::uint32_t>();
  if (size > 2 * core::encoder::max_error_bytes) {
    throw std::system_error(std::make_error_code(std::errc::protocol_error));
  }
  co_return co_await core::read_exactly(socket, size);
}

void write_now(core::tcp::socket& socket, std::string_view bytes) noexcept {
  if (socket.is_open())
    send(socket.native_handle(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

}  // namespace convene::rendezvous
