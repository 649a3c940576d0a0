#include "bootstrap/messages.hpp"

#include <sstream>

#include "core/codec.hpp"
#include "core/failure.hpp"

namespace convene::bootstrap {

static_assert(1 + core::encoder::max_error_bytes <= max_message_bytes);

std::string encode(const coordinator_address& address) {
  return fmt::format("{} {} {} {}", address.host, address.port, address.bootstrap_id,
                     address.attempt);
}

std::optional<coordinator_address> parse_coordinator_address(std::string_view text) {
  constexpr std::size_t max_address_bytes = 256;
  if (text.size() > max_address_bytes) return std::nullopt;
  coordinator_address address;
  std::istringstream in{std::string(text)};
  in.imbue(std::locale::classic());
  in >> address.host >> address.port >> address.bootstrap_id >> address.attempt;
  if (!in || encode(address) != text) return std::nullopt;
  return address;
}

std::string encode(const message& m) {
  core::encoder out;
  out.put(m.type);
  if (m.type == message_type::failed) {
    out.put(m.cause);
  } else if (m.type == message_type::linked) {
    out.put(static_cast<std::uint16_t>(m.hosts.size()));
    for (const int host : m.hosts) out.put(static_cast<std::uint16_t>(host));
  } else if (m.type == message_type::hello) {
    out.put(m.who.version).put(m.who.rank).put(m.who.security);
  } else if (m.type == message_type::joined) {
    out.put(m.who.rank).put(m.who.size).put(m.who.terms).put(m.who.address);
    out.put(static_cast<std::uint8_t>(m.who.has_gpu));
  }
  return core::encoder().put(static_cast<std::uint32_t>(out.bytes().size())).bytes() + out.bytes();
}

std::size_t parse_length(std::string_view prefix) {
  const auto length = core::decoder(prefix).get<std::uint32_t>();
  if (length > max_message_bytes) {
    core::raise(errc::limit_exceeded, "a message of {} bytes, where the limit is {}", length,
                max_message_bytes);
  }
  return length;
}

std::optional<message> parse_message(std::string_view body, std::uint32_t version) {
  core::decoder in(body);
  message m{.type = in.get<message_type>()};
  if (m.type == message_type::failed) {
    m.cause = in.get_error();
  } else if (m.type == message_type::linked) {
    for (int left = in.get<std::uint16_t>(); left > 0 && in.ok(); --left)
      m.hosts.push_back(in.get<std::uint16_t>());
  } else if (m.type == message_type::hello) {
    m.who.version = in.get<std::uint32_t>();
    m.who.rank = in.get<int>();
    if (in.ok() && m.who.version != version) return m;
    m.who.security = in.get<security_kind>();
    if (m.who.security < security_kind::encrypt || m.who.security > security_kind::none)
      return std::nullopt;
  } else if (m.type == message_type::joined) {
    m.who.rank = in.get<int>();
    m.who.size = in.get<int>();
    m.who.terms = in.get_string();
    m.who.address = in.get_string();
    const auto has_gpu = in.get<std::uint8_t>();
    m.who.has_gpu = has_gpu == 1;
    if (m.who.address.empty() || has_gpu > 1) return std::nullopt;
  } else if (m.type != message_type::welcome) {
    return std::nullopt;
  }
  if (!in.finished()) return std::nullopt;
  return m;
}

}  // namespace convene::bootstrap
