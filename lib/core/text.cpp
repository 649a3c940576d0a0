#include "core/text.hpp"

#include <array>
#include <bit>
#include <cstdint>
#include <optional>

#include <fmt/format.h>

namespace convene::core {
namespace {

struct character {
  std::uint32_t code;
  std::size_t bytes;
};

/// Decodes the first UTF-8 character of `text`, which is not empty. Empty if it is invalid.
std::optional<character> first_character(std::string_view text) noexcept {
  const auto lead = static_cast<std::uint8_t>(text.front());
  const auto bytes = static_cast<std::size_t>(std::countl_one(lead));
  if (bytes == 0) return character{lead, 1};
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return std::nullopt;
  std::uint32_t code = lead & (0x7FU >> bytes);
  for (const char c : text.substr(1, bytes - 1)) {
    const auto next = static_cast<std::uint8_t>(c);
    if (next >> 6U != 2) return std::nullopt;
    code = code << 6U | (next & 0x3FU);
  }
  constexpr std::array<std::uint32_t, 3> least{0x80, 0x800, 0x10000};
  const bool is_surrogate = code >= 0xD800 && code <= 0xDFFF;
  if (code < least[bytes - 2] || code > 0x10FFFF || is_surrogate) return std::nullopt;
  return character{code, bytes};
}

/// Also true for U+2028 and U+2029, which end a line for some readers.
constexpr bool is_control(std::uint32_t code) noexcept {
  return code < 0x20 || (code >= 0x7F && code < 0xA0) || code == 0x2028 || code == 0x2029;
}

void append_escaped(std::string& out, std::string_view text, std::string_view special) {
  while (!text.empty()) {
    const std::optional<character> c = first_character(text);
    if (!c) {
      out += "\xEF\xBF\xBD";
    } else if (is_control(c->code)) {
      out += c->code == '\n' ? "\\n" : fmt::format("\\u{:04x}", c->code);
    } else {
      if (special.find(text.front()) != std::string_view::npos) out += '\\';
      out += text.substr(0, c->bytes);
    }
    text.remove_prefix(c ? c->bytes : 1);
  }
}

}  // namespace

std::string one_line(std::string_view text) {
  std::string out;
  append_escaped(out, text, "");
  return out;
}

std::string json_string(std::string_view text) {
  std::string out(1, '"');
  append_escaped(out, text, R"("\)");
  return out += '"';
}

}  // namespace convene::core
