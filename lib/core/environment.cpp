#include "core/environment.hpp"

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include <fmt/format.h>

#include "core/failure.hpp"

namespace convene::core {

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
  std::string lower = *text;
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  const auto found = std::find(keywords.begin(), keywords.end(), lower);
  if (found == keywords.end()) {
    raise(errc::invalid_argument, "{} is \"{}\", but must be one of: {}", name, *text,
          fmt::join(keywords, ", "));
  }
  return found - keywords.begin();
}

}  // namespace convene::core
