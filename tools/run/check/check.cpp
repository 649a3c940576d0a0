#include "check.hpp"

#include <sys/resource.h>
#include <sys/utsname.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>

#include <convene/version.hpp>

#include "../process.hpp"
#include "probes.hpp"

namespace convene::run {
namespace {

constexpr unsigned timeout_seconds = 60;  // A GPU's driver may take long to start.

struct item {
  const char* name;
  std::string (*probe)();
  const char* advice;  // Printed if the probe fails.
  bool vital = false;  // If the probe fails, `--check` exits with 1.
};

constexpr std::array items{
    item{"shared memory", probes::shared_memory,
         "Ranks on one host use TCP, which is slower. Let the sandbox allow memfd_create and "
         "passing descriptors over Unix sockets."},
    item{"single copy", probes::single_copy,
         "Large messages are copied twice, unless their buffers come from allocate(). It needs "
         "kernel.yama.ptrace_scope=0, and a sandbox that allows process_vm_readv. If the call "
         "kills, set CONVENE_SINGLE_COPY=off."},
    item{"pidfd", probes::pidfd,
         "A rank's forked child hides its death from this host's ranks. It needs Linux 5.3, and a "
         "sandbox that allows pidfd_open."},
    item{"TCP over IPv4", probes::tcp_v4,
         "Ranks on one host meet at 127.0.0.1. Try: ip link set lo up", true},
    item{"TCP over IPv6", probes::tcp_v6, "Give MASTER_ADDR as an IPv4 address."},
    item{"io_uring", probes::uring,
         "TCP runs on epoll, which is slower with many peers. It needs Linux 5.7, "
         "kernel.io_uring_disabled=0, and a sandbox that allows it."},
    item{"interfaces", probes::interfaces, "Only jobs on this one host can run."},
    item{"CUDA driver", probes::cuda_driver,
         "Only GPU tensors need it. Install NVIDIA's driver; start a container with --gpus all."},
    item{"CUDA runtime", probes::cuda_runtime,
         "Only GPU tensors need it. Install CUDA 12.5 or later, on LD_LIBRARY_PATH."},
    item{"GPUs", probes::gpus,
         "Only GPU tensors need one. With a driver and a runtime, see CUDA_VISIBLE_DEVICES."},
    item{"NCCL", probes::nccl,
         "Only GPU tensors need it. Install NCCL 2.27 or later, on LD_LIBRARY_PATH."},
    item{"descriptors", probes::descriptors, "Raise ulimit -n.", true},
    item{"processors", probes::processors, "Let the sandbox allow sched_getaffinity.", true},
    item{"memory", probes::memory, "Let the sandbox allow sysinfo."},
    item{"security", probes::security, "Programs will fail to connect. Correct that.", true},
    item{"settings", probes::settings, "Programs will fail to connect. Correct or unset that.",
         true},
    item{"spelling", probes::unknown_settings, "Such a variable has no effect."}};

struct finding {
  bool present = false;
  std::string text;
};

[[noreturn]] void answer(const item& what, int sink) {
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  alarm(timeout_seconds);
  finding found;
  try {
    found = {true, what.probe()};
  } catch (const std::exception& e) {
    found.text = e.what();
  }
  _exit(write(sink, found.text.data(), found.text.size()) >= 0 && found.present ? 0 : 1);
}

/// Runs a probe in a child process, since a sandbox may kill it, and a driver may crash or hang.
finding examine(const item& what) try {
  auto pipe = make_pipe();
  const pid_t child = run_in_child([&] { answer(what, pipe.second.get()); });
  pipe.second = {};
  std::string text;
  std::array<char, 4096> bytes{};
  for (ssize_t size = 0; (size = read(pipe.first.get(), bytes.data(), bytes.size())) > 0;)
    text.append(bytes.data(), static_cast<std::size_t>(size));
  int status = 0;
  waitpid(child, &status, 0);
  if (!WIFSIGNALED(status)) return {status == 0, text};
  if (WTERMSIG(status) == SIGSYS) return {false, "a sandbox kills the process that tries"};
  if (WTERMSIG(status) == SIGALRM)
    return {false, fmt::format("no answer in {} s", timeout_seconds)};
  return {false, fmt::format("trying it ends a process ({})", strsignal(WTERMSIG(status)))};
} catch (const std::exception& e) {
  return {false, e.what()};
}

/// Breaks `text` at blanks, to keep it in its column.
void print_row(std::string_view name, std::string_view verdict, std::string_view text) {
  constexpr std::size_t width = 78;
  do {
    std::size_t end = text.find('\n');
    if (std::min(end, text.size()) > width)
      end = std::min({end, text.rfind(' ', width), text.find(' ', width)});
    fmt::print("{:<15}{:<5}{}\n", std::exchange(name, {}), std::exchange(verdict, {}),
               text.substr(0, end));
    text.remove_prefix(end == std::string_view::npos ? text.size() : end + 1);
  } while (!text.empty());
}

}  // namespace

int check() {
  utsname system{};
  uname(&system);
  fmt::print("convene {} on {} {}, {}\n\n", CONVENE_VERSION_STRING, system.sysname, system.release,
             system.machine);
  int status = 0;
  for (const item& what : items) {
    static_cast<void>(std::fflush(stdout));
    const finding found = examine(what);
    print_row(what.name, found.present ? "ok" : what.vital ? "BAD" : "no", found.text);
    if (found.present) continue;
    print_row({}, "->", what.advice);
    if (what.vital) status = 1;
  }
  return status;
}

}  // namespace convene::run
