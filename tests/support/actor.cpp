// One rank, for the tests that script whole processes. It connects as the environment says, does
// one all-reduce, and prints "ok SUM" or "error RANKS MESSAGE".
//
//   --timeout MS    for connecting
//   --liveness MS   or "forever"
//   --name NAME     of the group
//   --user ID       to run as
//   --refuse CALLS  system calls, from those in `refuse`, that a sandbox fails with EPERM
//   --forbid CALLS  system calls for which the sandbox kills the process
//   --fork WHEN     forks a child that lives until standard input ends, and prints "forked": once
//                   "connected", or while connecting, on "request" (a byte of standard input)
//   --repeat yes    after "ok", go on with large all-reduces until one fails
//   --then STEPS    after "ok", take these steps, which are those in `take_step`
//   -- COMMAND      run this in the sandbox instead

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <map>
#include <sstream>

#include <asio/as_tuple.hpp>
#include <asio/co_spawn.hpp>
#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/use_future.hpp>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <convene/connect.hpp>
#include <convene/pending.hpp>

#include "support/filling.hpp"
#include "support/process.hpp"

namespace {

using convene::test::fork_child;
using convene::test::say;

using flag_map = std::map<std::string, std::string>;

std::vector<std::string> words(const std::string& list) {
  std::vector<std::string> found;
  std::istringstream in(list);
  for (std::string word; in >> word;) found.push_back(word);
  return found;
}

void refuse(const std::string& name, std::uint32_t verdict) {
  struct call {
    std::uint32_t number;
    std::uint32_t argument = 0;  // If not 0, the index of an argument that must equal `value`.
    std::uint32_t value = 0;
  };
  const std::map<std::string, call> calls{
      {"memfd_create", {SYS_memfd_create}},         {"recvmsg", {SYS_recvmsg}},
      {"io_uring_setup", {SYS_io_uring_setup}},     {"pidfd_open", {SYS_pidfd_open}},
      {"SO_PEERPIDFD", {SYS_getsockopt, 2, 77}},    {"mremap", {SYS_mremap}},
      {"F_OFD_SETLK", {SYS_fcntl, 1, F_OFD_SETLK}}, {"process_vm_readv", {SYS_process_vm_readv}}};
  const call& c = calls.at(name);
  const auto argument = static_cast<std::uint32_t>(offsetof(seccomp_data, args)) + 8 * c.argument;
  const std::uint8_t if_different = c.argument != 0 ? 1 : 0;
  std::array<sock_filter, 6> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, c.number, 0, 3),
                                    BPF_STMT(BPF_LD | BPF_W | BPF_ABS, argument),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, c.value, 0, if_different),
                                    BPF_STMT(BPF_RET | BPF_K, verdict),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{rules.size(), rules.data()};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
    throw std::system_error(errno, std::system_category(), "seccomp");
  }
}

void become(uid_t user) {
  if (seteuid(user) != 0) throw std::system_error(errno, std::system_category(), "seteuid");
  // LeakSanitizer must be able to trace the process as it exits.
  static_cast<void>(std::atexit([] {
    if (seteuid(getuid()) == 0) prctl(PR_SET_DUMPABLE, 1);
  }));
}

bool read_input() {
  char byte = 0;
  return read(STDIN_FILENO, &byte, 1) > 0;
}

// Small enough to be sent eagerly, so that a burst can end before its receiver reads anything.
constexpr std::size_t burst_message_bytes = 8 << 10;

/// With `pausing`, the sender starts its send and then blocks until a byte of standard input comes.
asio::awaitable<void> move_allocated(convene::communicator world, bool sends, bool pausing) {
  const convene::tensor data = world.allocate(convene::dtype::int32, convene::shape(1 << 20));
  if (sends) {
    convene::test::fill_with(data.as<int>(), 7);
    const convene::pending<> sent = world.send(data, 1 - world.rank(), convene::eager);
    if (pausing) read_input();
    co_await sent.wait();
  } else {
    co_await world.recv(data, 1 - world.rank());
    if (!convene::test::holds_only(data.as<int>(), 7)) throw std::runtime_error("wrong data");
  }
}

/// Unwinds a forked child out of `main`, so that it runs every destructor.
struct end_of_child {};

/// The child tries the communicator, and exits normally.
asio::awaitable<void> fork_and_wait(convene::communicator world) {
  const pid_t child = fork();
  if (child == 0) {
    const auto [e] = co_await world.barrier(asio::as_tuple);
    say(std::string(e.message()));
    throw end_of_child();
  }
  int status = -1;
  waitpid(child, &status, 0);
  if (status != 0) throw std::runtime_error("the child has failed");
}

/// Reduces, or only watches, until the group fails or standard input has ended on every rank.
asio::awaitable<convene::error> work(convene::communicator group, bool is_busy) {
  using namespace std::chrono_literals;
  std::vector<int> ended(is_busy ? 1 << 16 : 1);
  while (true) {
    pollfd input{.fd = STDIN_FILENO, .events = 0, .revents = 0};
    const bool has_ended = poll(&input, 1, 0) > 0;
    if (!is_busy && !has_ended) {
      const auto [quiet, cause] = co_await group.failed({.timeout = 100ms}, asio::as_tuple);
      if (!quiet) co_return cause;
      continue;
    }
    ended[0] = has_ended ? 1 : 0;
    const auto [e] = co_await group.all_reduce(ended, ended, asio::as_tuple);
    if (e || ended[0] == group.size()) co_return e;
  }
}

/// The manual's recovery loop.
asio::awaitable<void> recover(convene::communicator group, bool is_busy) {
  while (const convene::error cause = co_await work(group, is_busy)) {
    const std::string_view text = cause.message();
    say(fmt::format("heard: {}", text.substr(text.find("rank"))));
    const auto [e, rest] = co_await group.shrink(asio::as_tuple);
    if (e) {
      say(fmt::format("refused, {}: {}", e.code().message(), e.message()));
      co_return;
    }
    group = rest;
    say(fmt::format("group {}", group.members()));
  }
  say(fmt::format("ends in {}", group.members()));
  co_await group.close();
}

/// `step` is a word, and for some a number after it. Transfers are between ranks 0 and 1.
asio::awaitable<void> take_step(convene::communicator world, std::string step, int number) {
  const int peer = 1 - world.rank();
  std::vector<char> data(burst_message_bytes);
  if (step == "pause") {  // Blocks the loop until a byte of standard input comes.
    read_input();
  } else if (step == "fork") {
    co_await fork_and_wait(world);
  } else if (step == "recover") {
    co_await recover(world, number != 0);
  } else if (step == "transport") {
    say("transport " + world.transport(peer));
  } else if (step == "count") {  // Many small messages each way, each in a write of its own.
    for (int i = 0; i < 2 * number; ++i) {
      const bool sends = world.rank() == i / number;
      std::array value{sends ? i : -1};
      if (sends) {
        co_await world.send(value, peer);
      } else {
        co_await world.recv(value, peer);
      }
      if (value[0] != i) throw std::runtime_error("wrong data");
    }
  } else if (step == "barrier") {
    co_await world.barrier();
  } else if (step == "send") {
    for (int i = 0; i < number; ++i) {
      convene::test::fill_with(data, static_cast<char>(i));
      co_await world.send(data, peer);
    }
  } else if (step == "recv") {
    for (int i = 0; i < number; ++i) {
      co_await world.recv(data, peer);
      if (!convene::test::holds_only(data, static_cast<char>(i)))
        throw std::runtime_error("wrong data");
    }
  } else if (step == "all_gather") {
    std::vector<char> all(std::size_t{2} << 20);
    data.assign(all.size() / 2, 7);
    co_await world.all_gather(data, all);
    if (!convene::test::holds_only(all, 7)) throw std::runtime_error("wrong data");
  } else if (step == "cancel_sends") {  // Starts small sends, and cancels those that find no room.
    for (int i = 0; i < number; ++i) const auto dropped = world.send({}, peer, convene::eager);
  } else if (step == "drain") {
    for (int i = 0; i < number; ++i) co_await world.recv({}, peer, asio::as_tuple);
  } else if (step == "send_allocated" || step == "recv_allocated") {
    co_await move_allocated(world, step == "send_allocated", number != 0);
  } else if (step == "spin") {  // Keeps the loop from sleeping, until the peer fails a receive.
    std::vector<char> own(8);
    auto waiting = world.recv(data, peer, asio::use_future);
    while (waiting.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
      auto sent = world.send(std::span(own).first(4), world.rank(), convene::eager);
      co_await world.recv(std::span(own).last(4), world.rank());
      co_await sent.wait();
    }
    waiting.get();
  } else {
    throw std::runtime_error("there is no step called " + step);
  }
  say(step + " done");
}

asio::awaitable<void> act(asio::io_context& io, convene::config settings, flag_map flags) {
  asio::posix::stream_descriptor input(io);
  if (flags["--fork"] == "request") {
    input.assign(dup(STDIN_FILENO));
    input.async_wait(asio::posix::descriptor_base::wait_read, [](asio::error_code aborted) {
      if (!aborted) fork_child();
    });
  }
  const auto world = co_await convene::connect(io.get_executor(), settings);
  if (flags["--fork"] == "connected") fork_child();
  std::vector<int> data(1 << 18, world.rank() + 1);
  co_await world.all_reduce(data, data);
  say(fmt::format("ok {}", data.back()));
  for (int i = 0; flags.contains("--repeat") && i < 100000; ++i)
    co_await world.all_reduce(data, data);
  for (const std::string& step : words(flags["--then"])) {
    if (step == "vanish") {  // The io_context is destroyed with the communicator open.
      io.stop();
      co_await asio::post(asio::deferred);
    }
    const std::size_t equals = step.find('=');
    const int number = equals == std::string::npos ? 0 : std::stoi(step.substr(equals + 1));
    co_await take_step(world, step.substr(0, equals), number);
  }
  co_await world.close();
}

std::chrono::nanoseconds duration_of(const std::string& text) {
  return text == "forever" ? convene::forever : std::chrono::milliseconds(std::stoll(text));
}

}  // namespace

int main(int argc, char** argv) try {
  flag_map flags{{"--timeout", "60000"}, {"--name", "default"}};
  char** const command = std::find(argv, argv + argc, std::string_view("--"));
  for (char** flag = argv + 1; flag + 1 < command; flag += 2) flags[flag[0]] = flag[1];
  for (const std::string& call : words(flags["--refuse"])) refuse(call, SECCOMP_RET_ERRNO | EPERM);
  for (const std::string& call : words(flags["--forbid"])) refuse(call, SECCOMP_RET_KILL_PROCESS);
  if (*command != nullptr) {
    execvp(command[1], command + 1);
    throw std::system_error(errno, std::system_category(), command[1]);
  }
  if (flags.contains("--user")) become(static_cast<uid_t>(std::stoi(flags["--user"])));
  convene::config settings = convene::config::from_environment();
  if (std::getenv("CONVENE_CONNECT_TIMEOUT") == nullptr)
    settings.connect_timeout = duration_of(flags["--timeout"]);
  if (flags.contains("--liveness")) settings.liveness = duration_of(flags["--liveness"]);
  settings.name = flags["--name"];

  asio::io_context io;
  asio::co_spawn(io, act(io, settings, flags), [](const std::exception_ptr& thrown) {
    if (thrown) std::rethrow_exception(thrown);
  });
  io.run();
} catch (const end_of_child&) {
  return 0;
} catch (const convene::exception& e) {
  say(fmt::format("error [{}] {}", fmt::join(e.error().ranks(), ","), e.what()));
  static_cast<void>(std::fputs(fmt::format("code: {}\n", e.code().message()).c_str(), stderr));
  return 1;
} catch (const std::exception& e) {
  say(e.what());
  return 2;
}
