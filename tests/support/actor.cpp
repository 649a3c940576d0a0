// One rank, for the tests that script whole processes. It connects as the environment says, does
// one all-reduce, and prints "ok SUM" or "error RANKS MESSAGE".
//
//   --timeout MS    for connecting
//   --name NAME     of the group
//   --refuse CALL   a sandbox refuses memfd_create, recvmsg or io_uring_setup
//   --repeat yes    after "ok", go on with large all-reduces until one fails

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <map>

#include <asio/co_spawn.hpp>
#include <asio/io_context.hpp>
#include <asio/use_future.hpp>
#include <fmt/format.h>

#include <convene/connect.hpp>

namespace {

void refuse(const std::string& name) {
  const std::map<std::string, std::uint32_t> calls{{"memfd_create", SYS_memfd_create},
                                                   {"recvmsg", SYS_recvmsg},
                                                   {"io_uring_setup", SYS_io_uring_setup}};
  std::array<sock_filter, 4> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, calls.at(name), 0, 1),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{rules.size(), rules.data()};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
    throw std::system_error(errno, std::system_category(), "seccomp");
  }
}

asio::awaitable<void> act(convene::config settings, bool repeat) {
  const auto world = co_await convene::connect(co_await asio::this_coro::executor, settings);
  std::vector<int> data(1 << 18, world.rank() + 1);
  co_await world.all_reduce(data, data);
  fmt::print("ok {}\n", data.back());
  static_cast<void>(std::fflush(stdout));
  for (int i = 0; repeat && i < 100000; ++i) co_await world.all_reduce(data, data);
  co_await world.close();
}

}  // namespace

int main(int argc, char** argv) try {
  std::map<std::string, std::string> flags{{"--timeout", "60000"}};
  for (int i = 1; i + 1 < argc; i += 2) flags[argv[i]] = argv[i + 1];
  if (flags.contains("--refuse")) refuse(flags["--refuse"]);
  convene::config settings = convene::config::from_environment();
  settings.connect_timeout = std::chrono::milliseconds(std::stoi(flags["--timeout"]));

  if (flags.contains("--name")) settings.name = flags["--name"];

  asio::io_context io;
  auto done = asio::co_spawn(io, act(settings, flags.contains("--repeat")), asio::use_future);
  io.run();
  done.get();
} catch (const convene::exception& e) {
  std::puts(fmt::format("error [{}] {}", fmt::join(e.error().ranks(), ","), e.what()).c_str());
  return 1;
} catch (const std::exception& e) {
  std::puts(e.what());
  return 2;
}
