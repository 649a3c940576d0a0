#pragma once

// Environment variables. Blanks around a value are ignored, and an empty value is unset. A bad
// value throws `exception`, naming the variable.

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace convene::rendezvous {

std::optional<std::string> read_text(const char* name);

std::optional<int> read_number(const char* name, int least, int most);

/// The index of the value in `keywords`, whatever its case.
std::optional<std::size_t> read_keyword(const char* name,
                                        std::span<const std::string_view> keywords);

struct placement {
  int rank = 0;
  int size = 1;
};

/// Where the innermost launcher has put this process.
placement read_placement(int max_size);

/// How often a group of `size` ranks has been restarted, as far as its ranks can agree on it.
int read_attempt(int size);

}  // namespace convene::rendezvous
