#pragma once

#include <string>
#include <string_view>

namespace convene::net {

inline constexpr std::size_t hmac_bytes = 32;

/// HMAC-SHA256. Throws `exception` if OpenSSL is configured without it.
std::string hmac(const std::string& key, std::string_view text);

/// Whether `claim` is `hmac(key, text)`. It compares in constant time, so that an attacker cannot
/// find the right value byte by byte from the timing.
bool is_hmac(std::string_view claim, const std::string& key, std::string_view text);

}  // namespace convene::net
