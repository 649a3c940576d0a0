#include "growth.hpp"

#include <algorithm>
#include <filesystem>
#include <limits>
#include <numeric>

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

  /// Serves requests in turn, each with an all-reduce on a new lane. Returns the most messages of
  /// any kind that a rank here has sent for one.
  double serve_requests() {
    constexpr int requests = 64;
    const auto serve = [](communicator world) -> asio::awaitable<void> {
      std::array value{0};
      for (std::uint64_t id = 0; id < requests; ++id) {
        const communicator lane = world.lane(id);
        co_await lane.all_reduce(value, value);
      }
    };
    return std::ranges::max(run_on_each(serve)) / requests;
  }

  /// Runs a barrier to which the last rank comes a second late. Returns the mean number of messages
  /// of any kind that a rank here has sent.
  double wait_for_late_rank() {
    const std::vector<double> sent = run_on_each([](communicator world) -> asio::awaitable<void> {
      asio::steady_timer delay(world.get_executor(), std::chrono::seconds(1));
      if (world.rank() == world.size() - 1) co_await delay.async_wait();
      co_await world.barrier();
    });
    return std::reduce(sent.begin(), sent.end()) / static_cast<double>(sent.size());
  }

  /// The least time of a few barriers.
  double barrier_milliseconds() {
    double least = std::numeric_limits<double>::max();
    for (int i = 0; i < 5; ++i) {
      const auto start = clock::now();
      run_on_each([](communicator world) -> asio::awaitable<void> { co_await world.barrier(); });
      least = std::min(least, 1e3 * seconds_since(start));
    }
    return least;
  }

 private:
  static double all_messages(const communicator& rank) {
    const counters totals = rank.counters();
    return static_cast<double>(totals.messages_sent + totals.control_messages_sent);
  }

  /// Returns the messages of any kind that each rank has sent.
  template <class Work>
  std::vector<double> run_on_each(Work work) {
    std::vector<double> sent;
    std::vector<std::future<void>> calls;
    for (const communicator& rank : ranks_) {
      sent.push_back(-all_messages(rank));
      calls.push_back(asio::co_spawn(io_, work(rank), asio::use_future));
    }
    io_.restart();
    io_.run();
    for (std::size_t i = 0; i < ranks_.size(); ++i) {
      calls[i].get();
      sent[i] += all_messages(ranks_[i]);
    }
    return sent;
  }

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
  const double connected = seconds_since({});

  const communicator& world = ranks.front();
  const auto size = static_cast<std::size_t>(world.size());
  const auto here = static_cast<double>(ranks.size());
  const auto over_ranks = [&](reduce_op op, double value) {
    const std::span one(&value, 1);
    if (local_ranks == 0)
      run_for_result(io, world.all_reduce(one, one, {.op = op}, asio::use_future));
    return value;
  };
  figure_list figures;
  const auto add_worst = [&](std::string name, double value) {
    figures.emplace_back(std::move(name), over_ranks(reduce_op::max, value));
  };
  const double last_start = over_ranks(reduce_op::max, start);
  add_worst("Connecting, ms", 1e3 * (connected - last_start));

  local_group group(io, ranks);
  for (const operation op : small_operations) {
    const bool whole =
        op == operation::all_reduce || op == operation::reduce || op == operation::broadcast;
    add_worst(fmt::format("Messages in {}", to_string(op)),
              group.run(op, op == operation::barrier ? 0 : (whole ? 2 : size) * sizeof(float)));
  }
  // Enough to go round every ring, and to fill the pools.
  for (int i = 0; i < 8; ++i) {
    group.run(operation::all_reduce, large_bytes);
    group.run(operation::all_to_all, large_bytes);
  }
  add_worst("Memory, MiB", (peak_mebibytes() - memory) / here);
  add_worst("Descriptors", (open_descriptors() - descriptors) / here);
  add_worst("A barrier, ms", group.barrier_milliseconds());
  add_worst("All messages for an all_reduce on a new lane", group.serve_requests());
  figures.emplace_back("All messages for a barrier with a late rank, on average",
                       over_ranks(reduce_op::average, group.wait_for_late_rank()));
  if (local_ranks == 0) run_for_result(io, world.close(asio::use_future));
  if (world.rank() == 0) print_figures(figures, json);
  return 0;
}

}  // namespace convene::bench
