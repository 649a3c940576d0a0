#include "process.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "core/process_info.hpp"

namespace convene::run {
namespace {

/// Sets up a forked child and executes the program. Returns only on failure, with `errno` set. It
/// may allocate after the fork, since the supervisor has no other threads.
void become(const launch& what) {
  // In its own session a rank gets the terminal's signals only through us, and can still read it.
  if (setsid() < 0) return;
  if (!what.input) {
    const int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (nothing < 0 || dup2(nothing, STDIN_FILENO) < 0) return;
  }
  if (what.output >= 0 &&
      (dup2(what.output, STDOUT_FILENO) < 0 || dup2(what.errors, STDERR_FILENO) < 0))
    return;
  if (what.processor) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(*what.processor, &set);
    if (sched_setaffinity(0, sizeof set, &set) != 0) return;
  }
  for (const auto& [name, value] : what.environment) setenv(name.c_str(), value.c_str(), 1);

  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  std::vector<char*> argv;
  argv.reserve(what.command.size() + 1);
  for (const std::string& word : what.command) argv.push_back(const_cast<char*>(word.c_str()));
  argv.push_back(nullptr);
  execvp(argv[0], argv.data());
}

std::vector<pid_t> children() {
  std::vector<pid_t> found;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const std::string name = entry.path().filename();
    pid_t pid = 0;
    std::from_chars(name.data(), name.data() + name.size(), pid);
    if (pid > 0 && core::process_info_of(pid).parent == getpid()) found.push_back(pid);
  }
  return found;
}

}  // namespace

std::pair<core::descriptor, core::descriptor> make_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) core::raise_errno("cannot make a pipe");
  return {core::descriptor(ends[0]), core::descriptor(ends[1])};
}

pid_t start_process(const launch& what) {
  auto [report, reporter] = make_pipe();  // Carries `errno`; a successful exec closes it.
  int reason = 0;
  const pid_t pid = run_in_child([&what, &reason, sink = reporter.get()] {
    become(what);
    reason = errno;
    _exit(write(sink, &reason, sizeof reason) < 0 ? own_failure : 126);
  });
  reporter = {};
  if (read(report.get(), &reason, sizeof reason) <= 0) return pid;
  throw launch_error(fmt::format("cannot run {}: {}", what.command.front(),
                                 std::system_category().message(reason)),
                     reason == ENOENT ? 127 : 126);
}

pid_t run_in_child(const std::function<void()>& work) {
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) core::raise_errno("cannot start a process");
  if (pid > 0) return pid;
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) _exit(own_failure);
  [&]() noexcept { work(); }();  // It must not unwind into the parent's code.
  _exit(0);
}

int await_exit(pid_t child) {
  int wait_status = 0;
  if (waitpid(child, &wait_status, 0) < 0) core::raise_errno("cannot wait for a process");
  return exit_status(wait_status);
}

void print_error(std::string_view message) {
  static_cast<void>(std::fputs(fmt::format("convene-run: {}\n", message).c_str(), stderr));
}

int exit_status(int wait_status) noexcept {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

std::vector<std::size_t> allowed_processors() {
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) != 0) core::raise_errno("cannot list the processors");
  std::vector<std::size_t> allowed;
  for (std::size_t processor = 0; processor < CPU_SETSIZE; ++processor) {
    if (CPU_ISSET(processor, &set)) allowed.push_back(processor);
  }
  return allowed;
}

void kill_children() {
  while (waitpid(-1, nullptr, WNOHANG) >= 0) {
    const std::vector<pid_t> pids = children();
    if (pids.empty()) return;
    for (const pid_t pid : pids) kill(pid, SIGKILL);
    for (const pid_t pid : pids) waitpid(pid, nullptr, 0);
  }
}

}  // namespace convene::run
