// What ranks read while a group forms or grows. Whatever is accepted must be what its writer would
// write.

#include "bootstrap/messages.hpp"
#include "core/codec.hpp"
#include "elastic/messages.hpp"
#include "fuzz/require.hpp"
#include "link/peer_address.hpp"

namespace {

using namespace convene;
using bootstrap::message_type;
using test::require;

void check_length(std::string_view prefix) {
  const bool allowed = core::decoder(prefix).get<std::uint32_t>() <= bootstrap::max_message_bytes;
  try {
    bootstrap::parse_length(prefix);
    require(allowed);
  } catch (const exception& e) {
    require(!allowed && e.code() == errc::limit_exceeded);
  }
}

void check_message(std::string_view body) {
  constexpr std::uint32_t version = 1;
  const auto parsed = bootstrap::parse_message(body, version);
  if (!parsed || (parsed->type == message_type::hello && parsed->who.version != version)) return;
  const std::string written = encode(*parsed).substr(bootstrap::length_bytes);
  if (parsed->type == message_type::hello || parsed->type == message_type::joined) {
    require(written == body &&
            parsed->who.address.empty() == (parsed->type == message_type::hello));
    return;
  }
  // An error has more than one spelling.
  const auto again = bootstrap::parse_message(written, version);
  require(again && again->hosts == parsed->hosts);
  require(again->cause.code() == parsed->cause.code());
  require(static_cast<bool>(parsed->cause) == (parsed->type == message_type::failed));
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size == 0) return 0;
  const std::string_view bytes(reinterpret_cast<const char*>(data) + 1, size - 1);
  if (data[0] == 0) {
    check_length(bytes.substr(0, bootstrap::length_bytes));
  } else if (data[0] == 1) {
    if (const auto where = bootstrap::parse_coordinator_address(bytes))
      require(encode(*where) == bytes);
  } else if (data[0] == 2) {
    if (const auto where = link::parse_peer_address(bytes)) require(encode(*where) == bytes);
  } else if (data[0] == 3) {
    if (const auto summary = elastic::parse_summary(bytes)) require(encode(*summary) == bytes);
    if (const auto said = elastic::parse_hello(bytes, 1))
      require(said->version != 1 || encode(*said) == bytes);
    if (const auto id = elastic::parse_greeting(bytes))
      require(elastic::encode_greeting(*id) == bytes);
  } else {
    check_message(bytes);
  }
  return 0;
}
