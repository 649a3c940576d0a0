#include "rendezvous/jobs.hpp"

#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <limits>

#include <fmt/format.h>

#include "core/environment.hpp"
#include "core/lineage.hpp"

namespace convene::rendezvous {

std::string open_mpi_job() {
  // Open MPI 4 tells its jobs apart by a 16-bit hash. The address of its server has a port in it.
  const auto name = core::read_text("PMIX_NAMESPACE");
  const auto server = core::read_text("PMIX_SERVER_URI2");
  return name && server ? fmt::format("Open MPI {} {}", *name, *server) : "";
}

/// Hydra names no job, but starts one proxy for it on each host, and `PMI_FD` leads there.
std::string hydra_job() {
  const int socket = core::read_number("PMI_FD", 0, std::numeric_limits<int>::max()).value_or(-1);
  ucred proxy{};
  socklen_t size = sizeof proxy;
  struct stat ids{};  // Containers may share a network, and each count processes from 1.
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &proxy, &size) != 0 ||
      stat("/proc/self/ns/pid", &ids) != 0) {
    return {};
  }
  // If a wrapper has closed the descriptor, its number may have come to mean something else.
  for (pid_t ancestor = getppid(); ancestor > 1;) {
    const core::lineage found = core::lineage_of(ancestor);
    if (ancestor == proxy.pid)
      return fmt::format("Hydra {} {} {}", ids.st_ino, ancestor, found.start_time);
    ancestor = found.parent;
  }
  return {};
}

std::string slurm_job() {
  const auto job = core::read_text("SLURM_JOB_ID");
  const auto step = core::read_text("SLURM_STEP_ID");
  if (!job || !step) return {};
  return fmt::format("Slurm {} {} {} {}", core::read_text("SLURM_CLUSTER_NAME").value_or(""), *job,
                     *step, core::read_text("SLURM_RESTART_COUNT").value_or("0"));
}

}  // namespace convene::rendezvous
