// What the trace does when writers die or fall behind. `test_trace.py` has whole programs.

#include "observe/trace.hpp"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <array>
#include <csignal>

#include <catch2/catch_test_macros.hpp>

namespace convene::test {
namespace {

using namespace std::chrono_literals;

struct scratch_file {
  core::descriptor file{memfd_create("trace", 0), "cannot make a file"};
  std::string path = fmt::format("/proc/self/fd/{}", file.get());
};

TEST_CASE_METHOD(scratch_file, "the child of a rank that dies while writing keeps nobody out") {
  std::array<int, 2> ends{};
  REQUIRE(pipe(ends.data()) == 0);
  const core::descriptor reader(ends[0]);
  const core::descriptor writer(ends[1]);  // The child lives until this is closed.
  const pid_t rank = fork();
  if (rank == 0) {
    observe::trace_file victim(path, false);
    if (fork() == 0) {
      close(writer.get());
      char byte = 0;
      _exit(read(reader.get(), &byte, 1) == 0 ? 0 : 1);
    }
    prctl(PR_SET_DUMPABLE, 0);
    const rlimit no_room{};
    setrlimit(RLIMIT_FSIZE, &no_room);
    static_cast<void>(std::signal(SIGXFSZ, SIG_DFL));
    victim.append(",1\n", 1s);
    _exit(0);
  }
  int status = 0;
  REQUIRE(waitpid(rank, &status, 0) == rank);
  REQUIRE((WIFSIGNALED(status) && WTERMSIG(status) == SIGXFSZ));
  CHECK(observe::trace_file(path, true).append(",2\n", 0s));
}

TEST_CASE_METHOD(scratch_file, "operations that a trace leaves out are counted before its end") {
  std::mutex mutex;
  std::string warning;
  const log_sink sink = [&](log_level /*level*/, int /*rank*/, std::string_view message) {
    const std::lock_guard lock(mutex);
    warning = message;
  };
  observe::trace tracing({path, false}, {log_level::warning, 0, sink}, 4);
  const operation_record operation;
  int left_out = 0;
  while (left_out < 3) left_out += tracing.add_start(0, operation) ? 0 : 1;
  tracing.flush();

  const std::lock_guard lock(mutex);
  CHECK(warning.find("lacks 3 operations") != std::string::npos);
}

}  // namespace
}  // namespace convene::test
