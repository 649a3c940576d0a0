#include "link/peer_address.hpp"

#include "core/codec.hpp"

namespace convene::link {

std::string encode(const peer_address& address) {
  return core::encoder().put(address.host).put(address.port).put(address.socket_name).bytes();
}

std::optional<peer_address> parse_peer_address(std::string_view bytes) {
  constexpr std::size_t max_text_bytes = 64;  // Fits a `sockaddr_un`.
  core::decoder in(bytes);
  peer_address address{.host = std::string(in.get_string()),
                       .port = in.get<std::uint16_t>(),
                       .socket_name = std::string(in.get_string())};
  if (!in.finished() || address.host.size() > max_text_bytes ||
      address.socket_name.size() > max_text_bytes)
    return std::nullopt;
  return address;
}

}  // namespace convene::link
