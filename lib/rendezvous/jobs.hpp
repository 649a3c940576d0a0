#pragma once

// The identity of the job that a launcher has put this process in. It is the same for the job's
// ranks on this host, and for no other job here. It is empty if the launcher does not tell.

#include <string>

namespace convene::rendezvous {

std::string open_mpi_job();
std::string hydra_job();
std::string slurm_job();

}  // namespace convene::rendezvous
