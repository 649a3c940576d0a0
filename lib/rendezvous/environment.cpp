#include "rendezvous/environment.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <limits>
#include <utility>

#include <fmt/format.h>

#include "core/failure.hpp"

namespace convene::rendezvous {
namespace {

struct launcher {
  const char* rank;
  const char* size;
};

// Innermost first: torchrun and mpirun inherit the variables of a Slurm job around them.
constexpr std::array launchers{
    launcher{"RANK", "WORLD_SIZE"},
    launcher{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    launcher{"PMI_RANK", "PMI_SIZE"},
    launcher{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
};

void check_size_limit(const char* name, int max_size) {
  const std::string text = read_text(name).value_or("");
  if (text.find_first_not_of("0123456789") != std::string::npos) return;
  // However many digits it has: strtoull saturates.
  if (std::cmp_greater(std::strtoull(text.c_str(), nullptr, 10), max_size)) {
    core::raise(errc::limit_exceeded, "{} is \"{}\", but a group has from 1 to {} ranks", name,
                text, max_size);
  }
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
    core::raise(errc::invalid_argument, "{} is \"{}\", but must be a whole number from {} to {}",
                name, *text, least, most);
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
    core::raise(errc::invalid_argument, "{} is \"{}\", but must be one of: {}", name, *text,
                fmt::join(keywords, ", "));
  }
  return found - keywords.begin();
}

int read_attempt(int size) {
  constexpr int most = std::numeric_limits<int>::max();
  if (const auto attempt = read_number("CONVENE_ATTEMPT", 0, most)) return *attempt;
  const auto restarts = read_number("TORCHELASTIC_RESTART_COUNT", 0, most);
  // Each of torchrun's agents keeps a count of its own, so ranks on several nodes may differ.
  return restarts && read_number("LOCAL_WORLD_SIZE", 1, most).value_or(size) == size ? *restarts
                                                                                     : 0;
}

placement read_placement(int max_size) {
  for (const launcher& l : launchers) {
    check_size_limit(l.size, max_size);
    const auto size = read_number(l.size, 1, max_size);
    // A Slurm batch script has a rank, but is one process and in no step.
    if (!size && (!read_text(l.rank) || &l == &launchers.back())) continue;
    const auto rank = read_number(l.rank, 0, size.value_or(max_size) - 1);
    if (size == 1) return {};
    if (!rank || !size) {
      core::raise(errc::invalid_argument, "{} is set, but {} is not", size ? l.size : l.rank,
                  size ? l.rank : l.size);
    }
    return {*rank, *size};
  }
  return {};
}

}  // namespace convene::rendezvous
