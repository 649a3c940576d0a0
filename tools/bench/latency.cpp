#include "latency.hpp"

#include <asio/experimental/awaitable_operators.hpp>
#include <fmt/format.h>

#include <convene/convene.hpp>

#include "harness.hpp"
#include "report.hpp"
#include "statistics.hpp"

namespace convene::bench {
namespace {

// Long enough for an idle rank to have gone to sleep.
constexpr std::chrono::milliseconds between_calls(1);

enum class company { none, send, all_reduce };

/// Appends the microseconds from the last rank's start of each call to the last rank's end of it.
asio::awaitable<void> time_single_calls(communicator lane, std::size_t calls,
                                        std::vector<double>& times) {
  std::vector<double> moments;
  asio::steady_timer timer(lane.get_executor());
  for (std::size_t call = 0; call < calls; ++call) {
    timer.expires_after(between_calls);
    co_await timer.async_wait();
    std::array<float, 2> data{1, 1};
    moments.push_back(seconds_since({}));
    co_await lane.all_reduce(data, data);
    moments.push_back(seconds_since({}));
    if (data[1] != static_cast<float>(lane.size())) throw std::runtime_error("a sum is wrong");
  }
  co_await lane.all_reduce(moments, moments, {.op = reduce_op::max});
  for (std::size_t i = 0; i < moments.size(); i += 2)
    times.push_back(1e6 * (moments[i + 1] - moments[i]));
}

asio::awaitable<void> keep_link_full(communicator lane, company kind, std::span<float> data,
                                     const std::vector<double>& until_filled) {
  for (std::array stop{kind == company::none ? 1 : 0}; stop[0] == 0;) {
    if (kind == company::all_reduce) {
      co_await lane.all_reduce(data, data, {.op = reduce_op::max});
    } else if (lane.rank() == 0) {
      co_await lane.send(data, 1);
    } else if (lane.rank() == 1) {
      co_await lane.recv(data, 0);
    }
    stop[0] = until_filled.empty() ? 0 : 1;
    co_await lane.all_reduce(stop, stop);
  }
}

asio::awaitable<figure_list> time_in_all_company(bool trying) {
  using asio::experimental::awaitable_operators::operator&&;
  const auto world =
      co_await connect(co_await asio::this_coro::executor, config::from_environment());
  if (world.size() < 2) throw std::invalid_argument("--latency needs two ranks");
  std::vector<float> bulk((std::size_t{trying ? 1U : 256U} << 20) / sizeof(float), 1);
  constexpr std::array names{"Alone", "Beside a send", "Beside an all_reduce"};
  figure_list figures;
  for (std::size_t i = 0; i < names.size(); ++i) {
    std::vector<double> times;
    co_await (time_single_calls(world, trying ? 10 : 1000, times) &&
              keep_link_full(world.lane(i), static_cast<company>(i), bulk, times));
    figures.emplace_back(fmt::format("{}, median, µs", names[i]), median_of(times));
    figures.emplace_back(fmt::format("{}, p99, µs", names[i]), percentile_of(times, 99));
  }
  co_await world.close();
  co_return world.rank() == 0 ? figures : figure_list();
}

}  // namespace

int measure_latency(bool json, bool trying) {
  asio::io_context io;
  auto result = asio::co_spawn(io, time_in_all_company(trying), asio::use_future);
  io.run();
  if (const figure_list figures = result.get(); !figures.empty()) print_figures(figures, json);
  return 0;
}

}  // namespace convene::bench
