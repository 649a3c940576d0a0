#pragma once

// The environment that the ranks get.

#include <string>
#include <utility>
#include <vector>

#include "options.hpp"

namespace convene::run {

using variables = std::vector<std::pair<std::string, std::string>>;

/// This node's part of the job.
struct share {
  int first_rank = 0;
  int world_size = 0;
};

/// A copy of this process's environment.
variables current_variables();

/// Sets CONVENE_JOB for the ranks and the node agent, unless it is set or no name can be derived.
void name_the_job(const options& opts);

/// Unsets the rank variables of an outer launcher, such as srun, which would mislead our ranks.
void forget_outer_launchers();

/// The user's secret, or else a random one that keeps out other users, jobs and earlier runs.
std::string job_secret();

variables rank_variables(const options& opts, const share& part, int local_rank,
                         const std::string& secret);

}  // namespace convene::run
