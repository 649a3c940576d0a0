#pragma once

#include <sys/types.h>

#include <csignal>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/descriptor.hpp"

namespace convene::run {

/// The exit status when convene-run itself fails.
inline constexpr int own_failure = 125;

/// How to start one rank's process.
struct launch {
  std::vector<std::string> command;
  std::vector<std::pair<std::string, std::string>> environment;  ///< Added to ours.
  std::optional<std::size_t> processor;
  bool input = false;  ///< Whether it keeps our standard input.
  int output = -1;     ///< These two replace its standard output and error, unless they are -1.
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

/// Runs `work` in a forked child, which is killed if this process dies.
pid_t run_in_child(const std::function<void()>& work);

/// Waits for a child to end, and returns its `exit_status`.
int await_exit(pid_t child);

/// Writes a line to standard error, after "convene-run: ".
void print_error(std::string_view message);

/// Returns the read end and the write end of a new pipe.
std::pair<core::descriptor, core::descriptor> make_pipe();

/// Converts a status from `waitpid` as a shell does: to the exit code, or 128 + the signal.
int exit_status(int wait_status) noexcept;

std::vector<std::size_t> allowed_processors();

/// Kills and reaps every child of this process, and the orphans that it inherits from them.
void kill_children();

}  // namespace convene::run
