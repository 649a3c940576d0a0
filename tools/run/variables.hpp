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

/// A copy of this process's.
variables current_variables();

/// Sets CONVENE_JOB for the ranks and the node agent, unless it is set or there is nothing to go
/// by.
void name_the_job(const options& opts);

/// Unsets what a launcher around this one has said about a place in its own job.
void forget_outer_launchers();

/// The user's, or else one that keeps out other users, other jobs and earlier runs of this one.
std::string job_secret();

variables rank_variables(const options& opts, const share& part, int local_rank,
                         const std::string& secret);

}  // namespace convene::run
