#include "core/environment.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>

#include <fmt/format.h>

#include "core/failure.hpp"

namespace convene::core {
namespace {

constexpr std::array<std::string_view, 8> switch_keywords{"off", "on",  "false", "true",
                                                          "no",  "yes", "0",     "1"};

std::optional<bool> position_of(std::optional<std::size_t> switch_keyword) noexcept {
  return switch_keyword ? std::optional(*switch_keyword % 2 == 1) : std::nullopt;
}

std::optional<std::size_t> find_keyword(std::string text,
                                        std::span<const std::string_view> keywords) {
  for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  const auto found = std::find(keywords.begin(), keywords.end(), text);
  if (found == keywords.end()) return std::nullopt;
  return found - keywords.begin();
}

}  // namespace

std::optional<std::string> read_text(const char* name) {
  const char* raw = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets one
  const std::string_view value = raw != nullptr ? raw : "";
  constexpr std::string_view blanks = " \t\r\n";
  const std::size_t first = value.find_first_not_of(blanks);
  if (first == std::string_view::npos) return std::nullopt;
  return std::string(value.substr(first, value.find_last_not_of(blanks) + 1 - first));
}

std::optional<int> read_number(const char* name, int least, int most) {
  const auto text = read_text(name);
  if (!text) return std::nullopt;
  const char* last = text->data() + text->size();
  int value = 0;
  const auto [end, failed] = std::from_chars(text->data(), last, value);
  if (failed != std::errc() || end != last || value < least || value > most) {
    raise(errc::invalid_argument, "{} is \"{}\", but must be a whole number from {} to {}", name,
          *text, least, most);
  }
  return value;
}

std::optional<std::size_t> read_keyword(const char* name,
                                        std::span<const std::string_view> keywords) {
  const auto text = read_text(name);
  if (!text) return std::nullopt;
  if (const auto index = find_keyword(*text, keywords)) return index;
  raise(errc::invalid_argument, "{} is \"{}\", but must be one of: {}", name, *text,
        fmt::join(keywords, ", "));
}

std::optional<bool> read_switch(const char* name) {
  return position_of(read_keyword(name, switch_keywords));
}

std::optional<bool> read_if_switch(const char* name) {
  return position_of(find_keyword(read_text(name).value_or(""), switch_keywords));
}

}  // namespace convene::core
