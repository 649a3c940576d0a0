#include "core/environment.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <map>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <convene/duration.hpp>

#include "core/failure.hpp"

namespace convene::core {
namespace {

// In pairs, so that an odd index means true.
constexpr std::array<std::string_view, 8> switch_keywords{"off", "on",  "false", "true",
                                                          "no",  "yes", "0",     "1"};

std::optional<bool> is_on(std::optional<std::size_t> switch_keyword) noexcept {
  return switch_keyword ? std::optional(*switch_keyword % 2 == 1) : std::nullopt;
}

std::string lower_case(std::string text) {
  for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return text;
}

/// The length of `unit` in seconds; 0 if it is unknown.
double seconds_in(std::string_view unit) {
  static const std::map<std::string_view, double> units{
      {"ns", 1e-9}, {"us", 1e-6},  {"µs", 1e-6},   {"ms", 1e-3}, {"s", 1},
      {"sec", 1},   {"second", 1}, {"m", 60},      {"min", 60},  {"minute", 60},
      {"h", 3600},  {"hr", 3600},  {"hour", 3600}, {"d", 86400}, {"day", 86400}};
  if (unit.size() > 2 && unit.ends_with('s') && unit != "µs") unit.remove_suffix(1);
  const auto found = units.find(unit);
  return found != units.end() ? found->second : 0;
}

std::optional<std::size_t> find_keyword(const std::string& given,
                                        std::span<const std::string_view> keywords) {
  const auto found = std::ranges::find(keywords, lower_case(given));
  if (found == keywords.end()) return std::nullopt;
  return found - keywords.begin();
}

}  // namespace

std::string_view trim(std::string_view text) noexcept {
  constexpr std::string_view blanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
  return text.substr(0, text.find_last_not_of(blanks) + 1);
}

std::optional<std::string> read_text(const char* name) {
  const char* raw = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets one
  const std::string_view value = trim(raw != nullptr ? raw : "");
  return value.empty() ? std::nullopt : std::optional<std::string>(value);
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

std::optional<std::size_t> read_if_keyword(const char* name,
                                           std::span<const std::string_view> keywords) {
  return find_keyword(read_text(name).value_or(""), keywords);
}

std::optional<bool> read_switch(const char* name) {
  return is_on(read_keyword(name, switch_keywords));
}

std::optional<bool> read_if_switch(const char* name) {
  return is_on(read_if_keyword(name, switch_keywords));
}

std::optional<std::chrono::nanoseconds> parse_duration(std::string_view text) {
  std::string compact = lower_case(std::string(text));
  std::erase(compact, ' ');
  if (compact == "forever" || compact == "never" || compact == "inf") return forever;
  double seconds = 0;
  std::string_view rest = compact;
  do {
    double count = 0;
    const auto [end, failed] = std::from_chars(rest.data(), rest.data() + rest.size(), count);
    if (failed != std::errc() || !(count >= 0)) return std::nullopt;
    const bool is_first = rest.size() == compact.size();
    rest.remove_prefix(static_cast<std::size_t>(end - rest.data()));
    const std::string_view unit = rest.substr(0, rest.find_first_of("0123456789"));
    const double scale = unit.empty() && is_first ? 1 : seconds_in(unit);
    if (scale == 0) return std::nullopt;
    seconds += count * scale;
    rest.remove_prefix(unit.size());
  } while (!rest.empty());
  return saturating_duration(std::chrono::duration<double, std::nano>(std::round(seconds * 1e9)));
}

std::optional<std::chrono::nanoseconds> read_duration(const char* name) {
  const auto text = read_text(name);
  if (!text) return std::nullopt;
  if (const auto duration = parse_duration(*text)) return duration;
  raise(errc::invalid_argument,
        "{} is \"{}\", but must be a duration, such as 500ms, 30s, 10min or forever", name, *text);
}

}  // namespace convene::core
