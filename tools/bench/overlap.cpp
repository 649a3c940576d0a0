#include "overlap.hpp"

#include <algorithm>
#include <atomic>

#include <asio/thread_pool.hpp>

#include <convene/convene.hpp>

#include "harness.hpp"
#include "report.hpp"
#include "statistics.hpp"

namespace convene::bench {
namespace {

constexpr std::size_t overlap_rounds = 9;

/// A fixed amount of work, so that whatever takes the core from it makes it longer.
void churn(double steps) {
  static std::atomic<std::uint64_t> result;
  std::uint64_t state = result;
  for (auto left = static_cast<std::uint64_t>(steps); left > 0; --left)
    state = state * state + left;
  result = state;
}

/// The seconds that the work takes on the slowest rank.
template <class Work>
double seconds_of(const communicator& world, Work work) {
  world.barrier(asio::use_future).get();
  const auto start = clock::now();
  work();
  std::array seconds{seconds_since(start)};
  world.all_reduce(seconds, seconds, {.op = reduce_op::max}, asio::use_future).get();
  return seconds[0];
}

}  // namespace

int measure_overlap(bool json, std::size_t bytes) {
  asio::thread_pool progress(1);
  const communicator world =
      connect(progress.get_executor(), config::from_environment(), asio::use_future).get();
  const std::vector<float> in(bytes / sizeof(float), 1);
  std::vector<float> out(in.size());
  const auto start = [&] { return world.all_reduce(in, out, asio::use_future); };
  const auto reduce = [&] { start().get(); };
  reduce();
  constexpr double sample = 2e7;
  // Only rank 0 computes, so that a host with two cores has one to spare.
  const double steps = (world.rank() == 0 ? 1 : 0) * sample * seconds_of(world, reduce) /
                       seconds_of(world, [] { churn(sample); });

  std::array<std::vector<double>, 4> series;
  for (std::size_t round = 0; round < overlap_rounds; ++round) {
    const double reducing = seconds_of(world, reduce);
    const double computing = seconds_of(world, [&] { churn(steps); });
    const double both = seconds_of(world, [&] {
      auto reduced = start();
      churn(steps);
      reduced.get();
    });
    series[0].push_back(1e3 * reducing);
    series[1].push_back(1e3 * computing);
    series[2].push_back(1e3 * both);
    series[3].push_back(100 * (reducing + computing - both) / std::min(reducing, computing));
  }
  world.close(asio::use_future).get();
  if (world.rank() == 0) {
    print_figures({{"all_reduce, ms", median_of(series[0])},
                   {"Computing, ms", median_of(series[1])},
                   {"Both at once, ms", median_of(series[2])},
                   {"Hidden, % of the shorter", median_of(series[3])}},
                  json);
  }
  return std::ranges::count(out, static_cast<float>(world.size())) == std::ssize(out) ? 0 : 1;
}

}  // namespace convene::bench
