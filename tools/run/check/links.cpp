// The links, tried with the library's own code between two ranks in this process.

#include <sys/eventfd.h>
#include <sys/uio.h>

#include <fstream>
#include <map>

#include <asio/co_spawn.hpp>
#include <asio/io_context.hpp>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <convene/connect.hpp>

#include "../process.hpp"
#include "../reservation.hpp"
#include "bootstrap/addresses.hpp"
#include "core/random.hpp"
#include "link/shm_handshake.hpp"
#include "link/socket_driver.hpp"
#include "probes.hpp"

namespace convene::run::probes {
namespace {

void rethrow(const std::exception_ptr& thrown) {
  if (thrown) std::rethrow_exception(thrown);
}

asio::awaitable<void> add_up(config settings) {
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  const communicator pair = co_await connect(executor, settings);
  std::vector<int> data(1 << 16, pair.rank() + 1);
  co_await pair.all_reduce(data, data);
  if (data != std::vector(data.size(), 3)) throw std::runtime_error("an all-reduce was wrong");
  co_await pair.close();
}

std::string add_up_over_tcp(const std::string& host, io_kind driver) {
  const auto all = bootstrap::list_interfaces();
  if (std::ranges::none_of(all, [&](const auto& i) { return i.address.to_string() == host; }))
    core::raise(errc::unsupported, "no interface has the address {}", host);
  const port_reservation reservation(host, 0);
  config settings;
  settings.size = 2;
  settings.host = host;
  settings.port = reservation.port();
  settings.secret = std::to_string(core::random_value());
  settings.link = link_kind::tcp;
  settings.io = driver;
  settings.timeout = settings.connect_timeout = std::chrono::seconds(20);
  asio::io_context io;
  for (; settings.rank < settings.size; ++settings.rank)
    asio::co_spawn(io, add_up(settings), rethrow);
  io.run();
  return "two ranks did an all-reduce at " + host;
}

/// Both ends of the handshake that sets up a shared-memory link.
class shm_trial {
 public:
  explicit shm_trial(const asio::any_io_executor& executor)
      : tasks_(executor), acceptor_(tasks_, link::listen_for_shm(name_), {}) {}

  asio::awaitable<void> run() {
    acceptor_.open([this](net::acceptor::pending_connection& pending) { return answer(pending); });
    tasks_.spawn(call());
    if (const error cause = co_await tasks_.join()) throw exception(cause);
  }

  bool has_pidfd = false;

 private:
  link::shm_party party(int rank) const {
    return {rank, doorbell_.get(), memory_.descriptor(), link::segment::capacity_for(2)};
  }

  asio::awaitable<void> answer(net::acceptor::pending_connection& pending) {
    co_await link::accept_shm(party(0), credentials_, pending);
  }

  asio::awaitable<void> call() {
    const link::shm_connection made = co_await link::request_shm(party(1), credentials_, 0, name_);
    has_pidfd = static_cast<bool>(made.process);
    tasks_.end();
  }

  const std::string name_ = fmt::format("convene-{:016x}", core::random_value());
  const net::credentials credentials_{std::to_string(core::random_value()), "check"};
  const core::descriptor doorbell_{eventfd(0, EFD_CLOEXEC), "cannot create an eventfd"};
  link::arena memory_;
  core::scope tasks_;
  net::acceptor acceptor_;
};

/// Returns whether the link has a pidfd.
bool link_by_memory() {
  asio::io_context io;
  shm_trial trial(io.get_executor());
  asio::co_spawn(io, trial.run(), rethrow);
  io.run();
  return trial.has_pidfd;
}

std::string ptrace_scope() {
  std::string scope;
  std::ifstream("/proc/sys/kernel/yama/ptrace_scope") >> scope;
  return scope.empty() ? "the kernel has no ptrace_scope" : "ptrace_scope is " + scope;
}

}  // namespace

std::string shared_memory() {
  link_by_memory();
  return "a link was set up";
}

std::string pidfd() {
  if (!link_by_memory()) throw std::runtime_error("pidfd_open and SO_PEERPIDFD both fail");
  return "a shared-memory link watches its peer's process";
}

// One child reads another: ranks are siblings, and Yama usually allows reading only descendants.
std::string single_copy() {
  auto original = core::random_value();
  const pid_t owner = run_in_child(pause);
  const pid_t reader = run_in_child([&] {
    std::uint64_t copy = 0;
    const iovec here{&copy, sizeof copy};
    const iovec there{&original, sizeof original};
    if (process_vm_readv(owner, &here, 1, &there, 1, 0) < 0) _exit(errno);
    _exit(copy == original ? 0 : EIO);
  });
  const int status = await_exit(reader);
  kill(owner, SIGKILL);
  await_exit(owner);
  if (status == 0) return "process_vm_readv reads a sibling process; " + ptrace_scope();
  if (status == 128 + SIGSYS) throw std::runtime_error("a sandbox kills for process_vm_readv");
  core::raise(errc::unsupported, "process_vm_readv: {}; {}", std::system_category().message(status),
              ptrace_scope());
}

std::string tcp_v4() { return add_up_over_tcp("127.0.0.1", io_kind::epoll); }

std::string tcp_v6() { return add_up_over_tcp("::1", io_kind::epoll); }

std::string uring() {
  link::make_uring_driver(1);
  return add_up_over_tcp("127.0.0.1", io_kind::uring);
}

std::string interfaces() {
  std::map<std::string, std::vector<std::string>> addresses;
  for (const auto& [name, address] : bootstrap::list_interfaces()) {
    if (!bootstrap::is_loopback(address)) addresses[name].push_back(address.to_string());
  }
  if (addresses.empty()) throw std::runtime_error("none has an address beyond loopback");
  std::string lines;
  for (const auto& [name, own] : addresses)
    lines += fmt::format("{}: {}\n", name, fmt::join(own, ", "));
  return lines;
}

}  // namespace convene::run::probes
