#include "variables.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "bootstrap/environment.hpp"
#include "core/environment.hpp"
#include "core/random.hpp"

namespace convene::run {

variables current_variables() {
  variables all;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (const std::size_t equals = text.find('='); equals != std::string_view::npos)
      all.emplace_back(text.substr(0, equals), text.substr(equals + 1));
  }
  return all;
}

void name_the_job(const options& opts) {
  if (core::read_text("CONVENE_JOB")) return;
  // Several nodes need the same name, so it cannot be random: it comes from an outer launcher.
  const std::string job = opts.nodes == 1 ? fmt::format("convene-run {:016x}", core::random_value())
                                          : bootstrap::placement_of_job(opts.nodes).job;
  if (!job.empty()) setenv("CONVENE_JOB", job.c_str(), 1);
}

void forget_outer_launchers() {
  // Variables that describe the allocation or configure a library, such as SLURM_JOB_ID, are kept.
  constexpr std::array prefixes{
      "TORCHELASTIC_", "ROLE_RANK",       "ROLE_WORLD_SIZE", "OMPI_COMM_WORLD_",
      "PMIX_RANK",     "PMIX_NAMESPACE",  "PMIX_ID",         "PMIX_SERVER_",
      "PMI_",          "MV2_COMM_WORLD_", "PALS_RANKID",     "ALPS_APP_PE",
      "MPI_LOCAL",     "SLURM_PROCID",    "SLURM_LOCALID",   "SLURM_STEP_NUM_TASKS"};
  for (const auto& variable : current_variables()) {
    const std::string& name = variable.first;
    if (std::ranges::any_of(prefixes, [&](const char* p) { return name.starts_with(p); }))
      unsetenv(name.c_str());
  }
}

std::string job_secret() {
  if (std::string given = bootstrap::read_secret(); !given.empty()) return given;
  return fmt::format("{:016x}", fmt::join(core::random_value<std::array<std::uint64_t, 4>>(), ""));
}

variables rank_variables(const options& opts, const share& part, int local_rank,
                         const std::string& secret) {
  variables own{{"RANK", std::to_string(part.first_rank + local_rank)},
                {"WORLD_SIZE", std::to_string(part.world_size)},
                {"LOCAL_RANK", std::to_string(local_rank)},
                {"LOCAL_WORLD_SIZE", std::to_string(opts.ranks)},
                {"GROUP_RANK", std::to_string(opts.node)},
                {"GROUP_WORLD_SIZE", std::to_string(opts.nodes)},
                {"MASTER_ADDR", opts.host},
                {"MASTER_PORT", std::to_string(opts.port)}};
  // A secret that is kept in a file stays out of the environment.
  if (!core::read_text("CONVENE_SECRET_FILE")) own.emplace_back("CONVENE_SECRET", secret);
  return own;
}

}  // namespace convene::run
