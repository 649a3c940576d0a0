#include "pair.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <convene/convene.hpp>

#include "statistics.hpp"

namespace convene::bench {
namespace {

/// A child that ends with this process. Returns 0 in the child.
pid_t fork_dependant() {
  const pid_t child = fork();
  if (child < 0) throw std::system_error(errno, std::system_category(), "cannot start a rank");
  if (child == 0) prctl(PR_SET_PDEATHSIG, SIGKILL);
  return child;
}

asio::awaitable<milliseconds> connect_and_play(play p, config settings, pid_t peer) {
  const auto world = co_await connect(co_await asio::this_coro::executor, settings);
  co_return co_await p(world, peer);
}

milliseconds run_pair(play p) {
  config settings = config::from_environment();
  asio::io_context reserving;
  asio::ip::tcp::socket reservation(reserving, asio::ip::tcp::v4());
  reservation.set_option(asio::socket_base::reuse_address(true));
  reservation.bind({asio::ip::address_v4::loopback(), 0});
  settings.host = "127.0.0.1";
  settings.port = reservation.local_endpoint().port();
  settings.external_store = false;
  settings.size = 2;

  const pid_t peer = fork_dependant();
  settings.rank = peer == 0 ? 1 : 0;
  asio::io_context io;
  auto samples = asio::co_spawn(io, connect_and_play(p, settings, peer), asio::use_future);
  io.run();
  if (peer == 0) std::_Exit(0);
  kill(peer, SIGKILL);
  waitpid(peer, nullptr, 0);
  return samples.get();
}

}  // namespace

void print_figures(std::span<const figure> figures, std::string_view heading, bool json) {
  std::vector<std::string> rows;
  for (const figure& f : figures) {
    milliseconds all;
    for (int run = 0; run < f.runs; ++run)
      std::ranges::copy(run_pair(f.p), std::back_inserter(all));
    const double median = median_of(all);
    const double worst = percentile_of(all, 100);
    rows.push_back(
        json ? fmt::format(R"("{}": {{"median_ms": {}, "worst_ms": {}}})", f.key, median, worst)
             : fmt::format("{:<42} {:>9.2f} {:>9.2f}", f.label, median, worst));
  }
  if (json) {
    fmt::print("{{{}}}\n", fmt::join(rows, ", "));
  } else {
    fmt::print("{:<42} {:>9} {:>9}\n{}\n", heading, "median", "worst", fmt::join(rows, "\n"));
  }
}

asio::awaitable<void> pause(std::chrono::nanoseconds delay) {
  asio::steady_timer timer(co_await asio::this_coro::executor, delay);
  co_await timer.async_wait();
}

}  // namespace convene::bench
