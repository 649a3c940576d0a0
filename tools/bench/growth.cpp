#include "growth.hpp"

#include <algorithm>
#include <filesystem>

#include <fmt/format.h>

#include <convene/convene.hpp>

#include "blocking.hpp"
#include "harness.hpp"
#include "initiate.hpp"
#include "report.hpp"
#include "responsiveness.hpp"

namespace convene::bench {
namespace {

constexpr std::array small_operations{
    operation::all_reduce, operation::reduce,  operation::reduce_scatter,
    operation::broadcast,  operation::barrier, operation::all_gather,
    operation::gather,     operation::scatter, operation::all_to_all};
constexpr std::size_t large_bytes = std::size_t{1} << 20;

double open_descriptors() {
  return static_cast<double>(
      std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}));
}

/// The ranks of this process, each with its buffers.
class local_group {
 public:
  local_group(asio::io_context& io, std::vector<communicator> ranks)
      : io_(io), ranks_(std::move(ranks)) {}

  /// Runs `op` once, checks the result, and returns the most messages that any rank here has sent.
  double run(operation op, std::size_t bytes) {
    std::vector<workload> loads;
    std::vector<std::uint64_t> before;
    std::vector<std::future<void>> calls;
    for (const communicator& rank : ranks_) {
      workload& w =
          loads.emplace_back(plan{.op = op, .sizes = {}}, bytes, false, rank.rank(), rank.size(),
                             [](const shape& s) { return tensor(dtype::float32, s); });
      w.fill(0);
      before.push_back(rank.counters().messages_sent);
      calls.push_back(initiate(rank, w, 0)(asio::use_future));
    }
    io_.restart();
    io_.run();
    std::uint64_t most = 0;
    for (std::size_t i = 0; i < ranks_.size(); ++i) {
      calls[i].get();
      if (loads[i].count_wrong(0) > 0) throw std::runtime_error("a result is wrong");
      most = std::max(most, ranks_[i].counters().messages_sent - before[i]);
    }
    return static_cast<double>(most);
  }

 private:
  asio::io_context& io_;
  std::vector<communicator> ranks_;
};

}  // namespace

int measure_growth(bool json, int local_ranks) {
  asio::io_context io;
  const double memory = peak_mebibytes();
  const double descriptors = open_descriptors();
  const double start = seconds_since({});
  const std::vector<communicator> ranks =
      local_ranks > 0
          ? local_world(io.get_executor(), local_ranks)
          : std::vector{run_for_result(
                io, connect(io.get_executor(), config::from_environment(), asio::use_future))};
  std::vector values{seconds_since({}), start};

  const communicator& world = ranks.front();
  const auto size = static_cast<std::size_t>(world.size());
  local_group group(io, ranks);
  for (const operation op : small_operations) {
    const bool whole =
        op == operation::all_reduce || op == operation::reduce || op == operation::broadcast;
    values.push_back(
        group.run(op, op == operation::barrier ? 0 : (whole ? 2 : size) * sizeof(float)));
  }
  // Enough to go round every ring, and to fill the pools.
  for (int i = 0; i < 8; ++i) {
    group.run(operation::all_reduce, large_bytes);
    group.run(operation::all_to_all, large_bytes);
  }
  const auto here = static_cast<double>(ranks.size());
  values.push_back((peak_mebibytes() - memory) / here);
  values.push_back((open_descriptors() - descriptors) / here);
  if (local_ranks == 0) {
    run_for_result(io, world.all_reduce(values, values, {.op = reduce_op::max}, asio::use_future));
    run_for_result(io, world.close(asio::use_future));
  }

  figure_list figures{{"Connecting, ms", 1e3 * (values[0] - values[1])},
                      {"Memory, MiB", values[values.size() - 2]},
                      {"Descriptors", values.back()}};
  for (std::size_t i = 0; i < small_operations.size(); ++i)
    figures.emplace_back(fmt::format("Messages in {}", to_string(small_operations[i])),
                         values[2 + i]);
  if (world.rank() == 0) print_figures(figures, json);
  return 0;
}

}  // namespace convene::bench
