#pragma once

// The identity of the job that a launcher has put this process in. It is the same for all the
// job's ranks, or with Hydra for those on this host. It is empty if the launcher does not tell.

#include <string>

namespace convene::bootstrap {

std::string torchrun_job();
std::string pmix_job();
std::string hydra_job();
std::string slurm_job();

}  // namespace convene::bootstrap
