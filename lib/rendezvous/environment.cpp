#include "rendezvous/environment.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <utility>

#include <fmt/format.h>

#include "core/environment.hpp"
#include "core/failure.hpp"
#include "rendezvous/jobs.hpp"

namespace convene::rendezvous {
namespace {

using core::read_number;
using core::read_text;

struct launcher {
  const char* rank;
  const char* size;
  const char* local_size;  // It has this, or else `hosts`.
  const char* hosts;
  std::string (*job)();
  std::string_view example;
};

// Innermost first: torchrun and mpirun inherit the variables of a Slurm job around them.
constexpr std::array launchers{
    launcher{"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", nullptr, nullptr, {}},
    launcher{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", nullptr,
             open_mpi_job, "mpirun -x MASTER_ADDR=HOST -x MASTER_PORT=29500 ..."},
    launcher{"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", nullptr, hydra_job,
             "mpiexec -genv MASTER_ADDR HOST -genv MASTER_PORT 29500 ..."},
    launcher{
        "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", nullptr, "SLURM_STEP_NUM_NODES", slurm_job,
        "export MASTER_ADDR=$(scontrol show hostnames | head -n 1) MASTER_PORT=29500; srun ..."},
};
constexpr const launcher& hydra = launchers[2];
constexpr const launcher& slurm = launchers[3];

void check_size_limit(const char* name, int max_size) {
  const std::string text = read_text(name).value_or("");
  if (text.find_first_not_of("0123456789") != std::string::npos) return;
  // However many digits it has: strtoull saturates.
  if (std::cmp_greater(std::strtoull(text.c_str(), nullptr, 10), max_size)) {
    core::raise(errc::limit_exceeded, "{} is \"{}\", but a group has from 1 to {} ranks", name,
                text, max_size);
  }
}

/// Every rank would otherwise take itself for a group of one.
void refuse_pmi_port() {
  if (!read_text("PMI_PORT") || !read_text("PMI_ID")) return;
  core::raise(errc::invalid_argument,
              "PMI_ID is set, but PMI_SIZE is not: mpiexec -pmi-port does not tell the size of the "
              "group; leave that option out, or set RANK (to $PMI_ID) and WORLD_SIZE");
}

/// Asks each launcher that agrees on the rank and size, since one may only repeat another's: srun
/// can set MPICH's variables, and scripts copy theirs to RANK and WORLD_SIZE.
placement locate(int rank, int size) {
  constexpr int most = std::numeric_limits<int>::max();
  placement found{rank, size};
  for (const launcher& l : launchers) {
    if (read_text(l.rank) != std::to_string(rank) || read_text(l.size) != std::to_string(size))
      continue;
    if (found.example.empty()) found.example = l.example;
    const auto count = read_number(l.hosts != nullptr ? l.hosts : l.local_size, 1, most);
    if (!count) continue;
    found.example = l.example;
    found.spread = l.hosts != nullptr ? *count > 1 : *count < size;
    if (l.job == nullptr) continue;
    if (!found.spread) found.job = l.job();
    break;
  }
  return found;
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
    if (!size && &l == &hydra) refuse_pmi_port();
    // A Slurm batch script has a rank, but is one process and in no step.
    if (!size && (!read_text(l.rank) || &l == &slurm)) continue;
    const auto rank = read_number(l.rank, 0, size.value_or(max_size) - 1);
    if (size == 1) return {};
    if (!rank || !size) {
      core::raise(errc::invalid_argument, "{} is set, but {} is not", size ? l.size : l.rank,
                  size ? l.rank : l.size);
    }
    return locate(*rank, *size);
  }
  return {};
}

}  // namespace convene::rendezvous
