// Probes of the system's limits on descriptors, processors and memory.

#include <sys/resource.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include <convene/config.hpp>

#include "../process.hpp"
#include "probes.hpp"

namespace convene::run::probes {
namespace {

/// The folders of this process's control group for `controller`, and of its ancestors.
std::vector<std::filesystem::path> control_groups(const std::string& controller) {
  std::vector<std::filesystem::path> folders;
  std::ifstream list("/proc/self/cgroup");
  // "number:controllers:path", where version 2 names no controllers.
  for (std::string number, names, group; std::getline(list, number, ':') &&
                                         std::getline(list, names, ':') &&
                                         std::getline(list, group);) {
    if (!names.empty() && ("," + names + ",").find("," + controller + ",") == std::string::npos)
      continue;
    folders.push_back(std::filesystem::path("/sys/fs/cgroup") / names);
    for (const auto& part : std::filesystem::path(group).relative_path())
      folders.push_back(folders.back() / part);
  }
  return folders;
}

std::string name_bytes(double bytes) {
  return bytes < 0x1p30 ? fmt::format("{:.0f} MiB", bytes / 0x1p20)
                        : fmt::format("{:.1f} GiB", bytes / 0x1p30);
}

}  // namespace

std::string descriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) core::raise_errno("cannot read the limit");
  // While a group forms, rank 0 needs `fixed`, plus 4 a rank over shared memory or 2 over TCP.
  const rlim_t fixed = 30 + std::min<rlim_t>(limit.rlim_cur / 16, 64);
  const auto ranks = [&](rlim_t each) {
    return std::min<rlim_t>((std::max(limit.rlim_cur, fixed) - fixed) / each, config::max_size);
  };
  if (ranks(4) < 2) core::raise(errc::limit_exceeded, "{} are too few for a group", limit.rlim_cur);
  if (ranks(4) == config::max_size)
    return fmt::format("{}: enough for the most ranks, {}", limit.rlim_cur, config::max_size);
  return fmt::format(
      "{}: enough for about {} ranks on one host, or {} over TCP\n"
      "For more, raise ulimit -n; its hard limit is {}.",
      limit.rlim_cur, ranks(4), ranks(2), limit.rlim_max);
}

std::string processors() {
  const std::size_t allowed = allowed_processors().size();
  auto least = static_cast<double>(allowed);
  for (const auto& folder : control_groups("cpu")) {
    double quota = 0;
    double period = 0;
    std::ifstream(folder / "cpu.max") >> quota >> period;
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
    if (quota > 0 && period > 0) least = std::min(least, quota / period);
  }
  std::string text = fmt::format("{} of {} may be used", allowed, get_nprocs_conf());
  if (least < static_cast<double>(allowed))
    text += fmt::format("; a control group allows the time of {:.3g}", least);
  return text;
}

std::string memory() {
  struct sysinfo system{};
  if (sysinfo(&system) != 0) core::raise_errno("cannot ask for its size");
  const double total = static_cast<double>(system.totalram) * system.mem_unit;
  double least = total;
  for (const auto& folder : control_groups("memory")) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      if (double bytes = 0; std::ifstream(folder / file) >> bytes) least = std::min(least, bytes);
    }
  }
  std::string text = name_bytes(total);
  if (least < total) text += "; a control group allows " + name_bytes(least);
  if (rlimit limit{}; getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
    text += "\nulimit -v gives each rank " + name_bytes(static_cast<double>(limit.rlim_cur));
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    text += fmt::format("\nulimit -f lets peers read only {} from allocate() in place",
                        name_bytes(static_cast<double>(limit.rlim_cur)));
  }
  return text;
}

}  // namespace convene::run::probes
