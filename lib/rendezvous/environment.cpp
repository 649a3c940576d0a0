#include "rendezvous/environment.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <utility>

#include <fmt/format.h>

#include "core/environment.hpp"
#include "core/failure.hpp"

namespace convene::rendezvous {
namespace {

using core::read_number;
using core::read_text;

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
