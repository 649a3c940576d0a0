#pragma once

#include <sys/types.h>

#include <csignal>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/descriptor.hpp"

namespace convene::run {

struct launch {
  std::vector<std::string> command;
  std::vector<std::pair<std::string, std::string>> environment;  ///< Added to ours.
  std::optional<std::size_t> processor;
  bool input = false;  ///< Whether it keeps our standard input.
  int output = -1;     ///< Replace its standard output and error, unless -1.
  int errors = -1;
};

/// The program could not be run. `status` is what a shell would exit with.
struct launch_error : std::runtime_error {
  launch_error(const std::string& message, int exit_status)
      : runtime_error(message), status(exit_status) {}
  int status;
};

/// Starts a process that leads a session of its own, and is killed if this one dies.
pid_t start_process(const launch& what);

/// The ends of a pipe: for reading, and for writing.
std::pair<core::descriptor, core::descriptor> make_pipe();

/// As a shell reports it: the exit code, or 128 + the signal.
int exit_status(int wait_status) noexcept;

std::vector<std::size_t> allowed_processors();

/// Kills and reaps every child of this process, and the orphans that it inherits from them.
void kill_children();

/// Holds a loopback port so that the kernel gives it to nobody else, while rank 0 can listen on it.
class port_reservation {
 public:
  /// 0: any free port.
  explicit port_reservation(std::uint16_t wanted);

  std::uint16_t port() const noexcept { return port_; }

 private:
  core::descriptor socket_;
  std::uint16_t port_;
};

}  // namespace convene::run
