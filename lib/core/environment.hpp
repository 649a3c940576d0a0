#pragma once

// Reads environment variables. Blanks around a value are ignored. A variable that is unset or empty
// gives `std::nullopt`. A bad value throws `exception`, naming the variable.

#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace convene::core {

/// `text` without the blanks around it.
std::string_view trim(std::string_view text) noexcept;

std::optional<std::string> read_text(const char* name);

std::optional<int> read_number(const char* name, int least, int most);

/// Returns the index of the variable's value in `keywords`, ignoring the value's case.
std::optional<std::size_t> read_keyword(const char* name,
                                        std::span<const std::string_view> keywords);

/// As `read_keyword`, but a value that is not a keyword gives `std::nullopt` instead of throwing.
std::optional<std::size_t> read_if_keyword(const char* name,
                                           std::span<const std::string_view> keywords);

/// Accepts "on" or "off", "true" or "false", "yes" or "no", and 1 or 0.
std::optional<bool> read_switch(const char* name);

/// As `read_switch`, but any other value gives `std::nullopt` instead of throwing.
std::optional<bool> read_if_switch(const char* name);

/// Parses text such as "30s", "1.5 min", "250ms" or "1h30m". A bare number is in seconds, and
/// "forever", "never" or "inf" gives the maximum. Empty for anything else.
std::optional<std::chrono::nanoseconds> parse_duration(std::string_view text);
std::optional<std::chrono::nanoseconds> read_duration(const char* name);

}  // namespace convene::core
