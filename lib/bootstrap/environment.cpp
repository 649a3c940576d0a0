#include "bootstrap/environment.hpp"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <optional>
#include <utility>

#include <fmt/format.h>

#include "bootstrap/jobs.hpp"
#include "core/descriptor.hpp"
#include "core/environment.hpp"
#include "core/failure.hpp"

namespace convene::bootstrap {
namespace {

using core::read_number;
using core::read_text;

/// The names of the variables that one launcher sets, or null for those that it lacks.
struct launcher {
  const char* rank;
  const char* size = nullptr;        // If it is null, the user must set WORLD_SIZE.
  const char* local_size = nullptr;  // The number of ranks on this host.
  const char* hosts = nullptr;       // The number of hosts, used in place of `local_size`.
  std::string (*job)() = nullptr;
  std::string_view example = {};
};

// Innermost first: torchrun and mpirun inherit the variables of a Slurm job around them.
constexpr std::array launchers{
    launcher{"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", nullptr, torchrun_job},
    launcher{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", nullptr,
             pmix_job, "mpirun -x MASTER_ADDR=HOST -x MASTER_PORT=29500 ..."},
    launcher{"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", nullptr, hydra_job,
             "mpiexec -genv MASTER_ADDR HOST -genv MASTER_PORT 29500 ..."},
    launcher{"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"},
    launcher{"PMIX_RANK", nullptr, nullptr, nullptr, pmix_job},
    launcher{"PALS_RANKID"},
    launcher{"ALPS_APP_PE"},
    launcher{
        "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", nullptr, "SLURM_STEP_NUM_NODES", slurm_job,
        "export MASTER_ADDR=$(scontrol show hostnames | head -n 1) MASTER_PORT=29500; srun ..."},
};
constexpr const launcher& plain = launchers.front();
constexpr const launcher& open_mpi = launchers[1];
constexpr const launcher& hydra = launchers[2];
constexpr const launcher& pmix = launchers[4];
constexpr const launcher& slurm = launchers.back();
constexpr int most = std::numeric_limits<int>::max();

void check_size_limit(const char* name, int max_size) {
  const std::string text = read_text(name).value_or("");
  if (text.find_first_not_of("0123456789") != std::string::npos) return;
  // strtoull saturates, so this also catches a number that overflows.
  if (std::cmp_greater(std::strtoull(text.c_str(), nullptr, 10), max_size)) {
    core::raise(errc::limit_exceeded, "{} is \"{}\", but a group has from 1 to {} ranks", name,
                text, max_size);
  }
}

/// Throws under `mpiexec -pmi-port`, where every rank would take itself for a group of one.
void reject_pmi_port() {
  if (!read_text("PMI_PORT") || !read_text("PMI_ID")) return;
  core::raise(errc::invalid_argument,
              "PMI_ID is set, but PMI_SIZE is not: mpiexec -pmi-port does not tell the size of the "
              "group; leave that option out, or set RANK (to $PMI_ID) and WORLD_SIZE");
}

bool is_present(const launcher& l) {
  // srun's plug-ins set other launchers' variables too. Slurm's own are preferred: they say more.
  if (&l == &pmix && read_text("PMIX_NAMESPACE").value_or("").starts_with("slurm.pmix"))
    return false;
  if (&l > &pmix && &l < &slurm && read_text(slurm.size) &&
      read_text(l.rank) == read_text(slurm.rank))
    return false;
  return read_text(l.rank) || (l.size != nullptr && read_text(l.size));
}

std::optional<int> size_of(const launcher& l, int max_size) {
  if (l.size == nullptr) return std::nullopt;
  check_size_limit(l.size, max_size);
  return read_number(l.size, 1, max_size);
}

/// The innermost launcher whose variables are set, searching from `first`; or null.
const launcher* find_launcher(const launcher* first) {
  const launcher* found = std::find_if(first, launchers.end(), is_present);
  return found != launchers.end() ? found : nullptr;
}

/// Throws if `source` reports a size of 1, but another launcher reports more ranks. RANK=0 and
/// WORLD_SIZE=1 may be left over in an image or a shell, or be set on purpose to make each process
/// a group of its own; only torchrun's are certain. Another launcher's size of 1 may describe the
/// shell from which a PMIx launcher was started.
void reject_leftover_of_one(const launcher& source) {
  if (&source == &open_mpi || read_text("TORCHELASTIC_RUN_ID")) return;
  reject_pmi_port();
  const launcher* other = find_launcher(&plain + 1);
  if (&source != &plain) other = &source < &pmix && is_present(pmix) ? &pmix : nullptr;
  if (other == nullptr) return;
  const bool has_size = other->size != nullptr && read_text(other->size);
  const char* reporter = has_size ? other->size : other->rank;
  const std::string value = read_text(reporter).value_or("0");
  if (has_size && value == "1") return reject_leftover_of_one(*other);
  // Under a launcher that reports no size, even rank 0 may be one of several.
  const bool is_in_doubt = other->size == nullptr && read_text(source.rank);
  if (!has_size && value == "0" && !is_in_doubt) return;
  core::raise(errc::invalid_argument,
              "{0} is 1, but {1} is {2}: for one group, unset {3} and {0}, or set them to the "
              "launcher's; for a group of one in each process, unset {1}",
              source.size, reporter, value, source.rank);
}

/// Whether a group of `size` ranks is the whole job of `l`, which has started either each rank or
/// one parent process on each node. Every rank must get the same answer.
bool covers(const launcher& l, int size) {
  const auto theirs = l.size != nullptr ? read_text(l.size) : std::nullopt;
  if (theirs)
    return theirs == std::to_string(size) ||
           (&l == &slurm && theirs == read_text("GROUP_WORLD_SIZE"));
  return &l == &pmix ? !is_present(open_mpi) : !read_text(plain.rank);
}

/// Fills in the placement from every launcher that agrees on the size, since one may only repeat
/// another's variables: srun can set MPICH's, and scripts copy theirs to RANK and WORLD_SIZE. Ranks
/// are not compared, since a script may renumber them, and only some would get the job's id.
placement locate(int rank, int size) {
  placement found{rank, size};
  for (const launcher& l : launchers) {
    if (!is_present(l) || !covers(l, size)) continue;
    if (found.example.empty()) found.example = l.example;
    const char* counter = l.hosts != nullptr ? l.hosts : l.local_size;
    const auto count = counter != nullptr ? read_number(counter, 1, most) : std::nullopt;
    if (count && !found.spread && !found.on_one_host) {
      found.spread = l.hosts != nullptr ? *count > 1 : *count < size;
      found.on_one_host = !found.spread;
    }
    // Hydra's job id is that of its proxy, which differs from host to host.
    if (found.job.empty() && l.job != nullptr && (l.job != hydra_job || found.on_one_host))
      found.job = l.job();
  }
  return found;
}

// In the order of `security_kind`.
constexpr std::array<std::string_view, 3> security_keywords{"encrypt", "authenticate", "none"};

std::string read_secret_file(const std::string& path) {
  constexpr std::size_t max_bytes = std::size_t{64} << 10;
  const auto reject = [&path](std::string_view fault) {
    core::raise(errc::invalid_argument, "CONVENE_SECRET_FILE is \"{}\", {}", path, fault);
  };
  const core::descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text(max_bytes + 1, '\0');
  std::size_t size = 0;
  for (ssize_t got = 1; got != 0 && size < text.size(); size += static_cast<std::size_t>(got)) {
    got = file ? TEMP_FAILURE_RETRY(read(file.get(), &text[size], text.size() - size)) : -1;
    if (got < 0) reject("which cannot be read: " + std::system_category().message(errno));
  }
  if (size > max_bytes) reject("which has more than the 64 KiB that a secret may have");
  const std::string_view secret = core::trim(std::string_view(text).substr(0, size));
  if (secret.empty()) reject("which is empty");
  return std::string(secret);
}

}  // namespace

std::string read_secret() {
  const std::optional<std::string> given = read_text("CONVENE_SECRET");
  const std::optional<std::string> path = read_text("CONVENE_SECRET_FILE");
  if (!path) return given.value_or("");
  std::string secret = read_secret_file(*path);
  if (given && *given != secret) {
    core::raise(errc::invalid_argument,
                "CONVENE_SECRET and CONVENE_SECRET_FILE give different secrets; unset one");
  }
  return secret;
}

security_kind read_security() {
  return static_cast<security_kind>(
      core::read_keyword("CONVENE_SECURITY", security_keywords).value_or(0));
}

std::string_view keyword_of(security_kind security) noexcept {
  const auto index = static_cast<std::size_t>(security);
  return index < security_keywords.size() ? security_keywords[index] : "unknown";
}

int read_attempt(int size) {
  if (const auto attempt = read_number("CONVENE_ATTEMPT", 0, most)) return *attempt;
  const auto restarts = read_number("TORCHELASTIC_RESTART_COUNT", 0, most);
  // Each of torchrun's agents keeps a count of its own, so ranks on several nodes may differ.
  return restarts && read_number("LOCAL_WORLD_SIZE", 1, most).value_or(size) == size ? *restarts
                                                                                     : 0;
}

placement read_placement(int max_size) {
  const launcher* source = find_launcher(launchers.data());
  if (source == nullptr || source > &hydra) reject_pmi_port();
  if (source == nullptr) {
    if (read_text("LOCAL_RANK").value_or("0") == "0") return {};
    core::raise(errc::invalid_argument, "LOCAL_RANK is set, but RANK and WORLD_SIZE are not");
  }
  const char* size_name = source->size;
  const std::optional<int> size = size_of(*source, max_size);
  if (size == 1) {
    reject_leftover_of_one(*source);
    read_number(source->rank, 0, 0);
    return {};
  }
  if (const launcher* other = find_launcher(source + 1);
      source == &plain && !read_text(plain.rank) && other != nullptr) {
    source = other;
    if (const auto theirs = size_of(*other, max_size); theirs && theirs != size) {
      core::raise(errc::invalid_argument, "WORLD_SIZE is {}, but {} is {}, and RANK is not set",
                  *size, other->size, *theirs);
    }
  }
  const auto rank = read_number(source->rank, 0, size.value_or(max_size) - 1);
  if (rank && size) return locate(*rank, *size);
  if (size)
    core::raise(errc::invalid_argument, "{} is set, but {} is not", size_name, source->rank);
  // A Slurm batch script has a rank, but is one process and in no step.
  if (source == &slurm && rank == 0) return {};
  if (size_name != nullptr && source != &slurm)
    core::raise(errc::invalid_argument, "{} is set, but {} is not", source->rank, size_name);
  core::raise(errc::invalid_argument,
              "{} is set, but its launcher does not tell the size of the group: set WORLD_SIZE",
              source->rank);
}

placement placement_of_job(int size) try {
  placement launched = read_placement(most);
  return launched.size == size ? launched : placement();
} catch (const exception&) {
  // The caller has not used `config::from_environment`, which would have thrown this too.
  return {};
}

}  // namespace convene::bootstrap
