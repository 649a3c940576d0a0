#pragma once

// For programs that a test runs as whole processes.

#include <poll.h>
#include <unistd.h>

#include <cstdio>
#include <string>

namespace convene::test {

/// Prints a line and flushes it, so that the test can read it at once.
inline void say(const std::string& line) {
  std::puts(line.c_str());
  static_cast<void>(std::fflush(stdout));
}

/// Forks a child that holds this process's descriptors until the test closes its standard input.
inline void fork_child() {
  if (fork() != 0) return say("forked");
  close(STDOUT_FILENO);
  close(STDERR_FILENO);
  pollfd input{STDIN_FILENO, 0, 0};  // It wakes only when the input ends.
  poll(&input, 1, -1);
  _exit(0);
}

}  // namespace convene::test
