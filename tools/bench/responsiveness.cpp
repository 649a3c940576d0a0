#include "responsiveness.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <ctime>

#include <fmt/format.h>

#include <convene/convene.hpp>

#include "harness.hpp"
#include "statistics.hpp"

namespace convene::bench {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t elements = (std::size_t{256} << 20) / sizeof(float);
constexpr int repetitions = 8;

asio::awaitable<void> reduce_repeatedly(communicator world, std::span<const float> in,
                                        std::span<float> out) {
  for (int i = 0; i < repetitions; ++i) co_await world.all_reduce(in, out);
}

/// Rank 0 is two seconds late for a barrier. Returns the others' use of a core, in percent.
asio::awaitable<double> wait_for_latecomer(communicator world) {
  const auto start = clock::now();
  const std::clock_t used_before = std::clock();
  asio::steady_timer timer(world.get_executor(), world.rank() == 0 ? 2s : 0s);
  co_await timer.async_wait();
  co_await world.barrier();
  co_return 100.0 * static_cast<double>(std::clock() - used_before) / CLOCKS_PER_SEC /
      seconds_since(start);
}

asio::awaitable<int> measure(bool json) {
  const std::vector<float> in(elements, 1);
  std::vector<float> out(elements, -1);
  const double memory_before = peak_mebibytes();

  const auto world =
      co_await connect(co_await asio::this_coro::executor, config::from_environment());
  const lateness late = co_await lateness_during(reduce_repeatedly(world, in, out), 500us);
  const auto right = std::count(out.begin(), out.end(), static_cast<float>(world.size()));

  co_await world.barrier();
  const double waiting = co_await wait_for_latecomer(world);
  std::array figures{late.p99_ms, late.worst_ms, peak_mebibytes() - memory_before, waiting,
                     static_cast<double>(std::ssize(out) - right)};
  co_await world.all_reduce(figures, figures, {.op = reduce_op::max});
  co_await world.close();

  const auto [p99, worst, memory, cpu, wrong] = figures;
  if (world.rank() == 0 && json) {
    fmt::print(
        R"({{"late_p99_ms": {}, "late_max_ms": {}, "memory_mib": {}, "waiting_cpu_percent": {}, "wrong": {}}})"
        "\n",
        p99, worst, memory, cpu, wrong);
  } else if (world.rank() == 0) {
    fmt::print(
        "During a 256 MiB all_reduce ({} wrong elements):\n"
        "  a timer on the same loop was late by {:.2f} ms at p99, and {:.2f} ms at worst\n"
        "  the process had grown by {:.1f} MiB since before it connected\n"
        "A rank that waited 2 s used {:.3f}% of a core.\n",
        wrong, p99, worst, memory, cpu);
  }
  co_return wrong == 0 ? 0 : 1;
}

}  // namespace

double peak_mebibytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) / 1024;
}

asio::awaitable<lateness> lateness_during(asio::awaitable<void> work,
                                          std::chrono::nanoseconds period) {
  const auto executor = co_await asio::this_coro::executor;
  std::vector<double> samples;
  asio::steady_timer timer(executor, period);
  auto done = asio::co_spawn(executor, std::move(work), asio::use_future);
  do {
    co_await timer.async_wait();
    samples.push_back(1e3 * seconds_since(timer.expiry()));
    timer.expires_after(period);
  } while (done.wait_for(0s) != std::future_status::ready);
  done.get();
  co_return lateness{percentile_of(samples, 99), percentile_of(samples, 100)};
}

int measure_responsiveness(bool json) {
  asio::io_context io;
  auto status = asio::co_spawn(io, measure(json), asio::use_future);
  io.run();
  return status.get();
}

}  // namespace convene::bench
