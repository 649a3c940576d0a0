#include "bootstrap/jobs.hpp"

#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <limits>

#include <fmt/format.h>

#include "core/environment.hpp"
#include "core/process_info.hpp"

namespace convene::bootstrap {

std::string torchrun_job() {
  // torchrun sets "none" or "default" when the user has given no --rdzv-id.
  const std::string id = core::read_text("TORCHELASTIC_RUN_ID").value_or("none");
  return id == "none" || id == "default" ? "" : "torchrun " + id;
}

std::string pmix_job() {
  const auto name = core::read_text("PMIX_NAMESPACE");
  if (!name) return {};
  // Open MPI 4's namespace is only a 16-bit hash, so two jobs may collide. If all ranks share one
  // PMIx server, that server's address tells the jobs apart.
  const auto local_size = core::read_text("OMPI_COMM_WORLD_LOCAL_SIZE");
  const bool one_server = local_size && local_size == core::read_text("OMPI_COMM_WORLD_SIZE");
  return fmt::format("PMIx {} {}", *name,
                     one_server ? core::read_text("PMIX_SERVER_URI2").value_or("") : "");
}

/// Hydra names no job, but starts one proxy for it on each host. `PMI_FD` is a socket to the proxy.
std::string hydra_job() {
  const int socket = core::read_number("PMI_FD", 0, std::numeric_limits<int>::max()).value_or(-1);
  ucred proxy{};
  socklen_t size = sizeof proxy;
  struct stat ids{};  // The PID namespace: containers may share a network, but repeat PIDs.
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &proxy, &size) != 0 ||
      stat("/proc/self/ns/pid", &ids) != 0) {
    return {};
  }
  // The proxy must be an ancestor: a wrapper may have closed `PMI_FD`, and its number be reused.
  for (pid_t ancestor = getppid(); ancestor > 1;) {
    const core::process_info found = core::process_info_of(ancestor);
    if (ancestor == proxy.pid)
      return fmt::format("Hydra {} {} {}", ids.st_ino, ancestor, found.start_time);
    ancestor = found.parent;
  }
  return {};
}

std::string slurm_job() {
  const auto job = core::read_text("SLURM_JOB_ID");
  if (!job) return {};
  const std::string step = core::read_text("SLURM_STEP_ID").value_or("batch");
  return fmt::format("Slurm {} {} {} {}", core::read_text("SLURM_CLUSTER_NAME").value_or(""), *job,
                     step, core::read_text("SLURM_RESTART_COUNT").value_or("0"));
}

}  // namespace convene::bootstrap
