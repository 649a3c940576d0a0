#pragma once

// Escapes untrusted bytes, a user's or a peer's, for logs and traces. Invalid UTF-8 becomes U+FFFD.

#include <string>
#include <string_view>

namespace convene::core {

/// Escapes control characters, so that `text` can neither forge a line nor steer a terminal.
std::string one_line(std::string_view text);

/// `text` as a JSON string, with its quotes.
std::string json_string(std::string_view text);

}  // namespace convene::core
