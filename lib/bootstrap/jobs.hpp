#pragma once

// Each function returns the id that a launcher has given this process's job, or an empty string.
// The id is the same for all the job's ranks; with Hydra, only for those on one host.

#include <string>

namespace convene::bootstrap {

std::string torchrun_job();
std::string pmix_job();
std::string hydra_job();
std::string slurm_job();

}  // namespace convene::bootstrap
