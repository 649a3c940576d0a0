// convene-run is two processes. The one that the user starts only passes signals to the other, the
// supervisor, which can therefore clean up even when the first is killed with SIGKILL.

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "check/check.hpp"
#include "options.hpp"
#include "process.hpp"
#include "supervisor.hpp"

namespace {

using namespace convene::run;

/// Opens /dev/null on any of descriptors 0 to 2 that is closed. Otherwise a socket or a pipe would
/// get that number, here or in a rank, and be used as a standard stream.
void fill_standard_descriptors() {
  for (int fd = 0; fd >= 0 && fd <= STDERR_FILENO;) {
    fd = open("/dev/null", O_RDWR);
    if (fd > STDERR_FILENO) close(fd);
  }
}

/// A rank needs three descriptors for each peer on its host, and the usual soft limit is 1,024.
void raise_descriptor_limit() {
  constexpr rlim_t plenty = 65536;  // Some programs close every descriptor up to the limit.
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::max(limit.rlim_cur, std::min(limit.rlim_max, plenty));
  setrlimit(RLIMIT_NOFILE, &limit);
}

/// Forwards signals to the supervisor until it exits, and returns its exit status.
int relay_signals(pid_t supervisor, const sigset_t& signals) {
  while (true) {
    const int signal = sigwaitinfo(&signals, nullptr);
    int wait_status = 0;
    if (signal == SIGCHLD && waitpid(supervisor, &wait_status, WNOHANG) == supervisor) {
      return exit_status(wait_status);
    }
    if (signal > 0 && signal != SIGCHLD) kill(supervisor, signal);
    if (signal == SIGTSTP) kill(getpid(), SIGSTOP);
  }
}

}  // namespace

int main(int argc, char** argv) {
  fill_standard_descriptors();
  const auto parsed = parse_options(argc, argv);
  const auto* opts = std::get_if<options>(&parsed);
  if (opts == nullptr) return *std::get_if<int>(&parsed);

  static_cast<void>(std::signal(SIGCHLD, SIG_DFL));  // If ignored, it would discard exit statuses.
  if (opts->check) return check();
  raise_descriptor_limit();
  const sigset_t signals = handled_signals();
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  const pid_t self = getpid();
  const pid_t supervisor = fork();
  if (supervisor > 0) return relay_signals(supervisor, signals);
  if (supervisor < 0 || setsid() < 0 || prctl(PR_SET_PDEATHSIG, parent_death_signal()) != 0 ||
      getppid() != self) {
    std::perror("convene-run: cannot start");
    return own_failure;
  }
  return supervise(*opts);
}
