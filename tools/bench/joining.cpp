#include "joining.hpp"

#include <convene/convene.hpp>

#include "blocking.hpp"
#include "harness.hpp"
#include "report.hpp"
#include "statistics.hpp"

namespace convene::bench {
namespace {

/// The caller times only joins, and the members only the rest. 0 leaves a figure to the others.
double own_percentile(const std::vector<double>& samples, std::size_t percent) {
  return samples.empty() ? 0 : percentile_of(samples, percent);
}

/// Runs 8-byte all-reduces back to back, until `is_over()` on every member.
template <class Condition>
asio::awaitable<void> reduce_until(communicator group, std::vector<double>& milliseconds,
                                   Condition is_over) {
  for (std::array<std::int64_t, 1> over{}; over[0] < group.size();) {
    over[0] = is_over() ? 1 : 0;
    const auto start = clock::now();
    co_await group.all_reduce(over, over);
    milliseconds.push_back(1e3 * seconds_since(start));
  }
}

asio::awaitable<communicator> accept_and_admit(communicator group, const acceptor& door) {
  join_request request;
  if (group.rank() == 0) request = co_await door.accept();
  co_return co_await group.admit(std::move(request), 0);
}

asio::awaitable<void> time_joins(bool json, int rounds) {
  const asio::any_io_executor executor = co_await asio::this_coro::executor;
  config settings = config::from_environment();
  const communicator world = co_await connect(executor, settings);
  if (world.size() < 2) throw std::invalid_argument("--joining needs at least two ranks");
  const bool joins = world.rank() == world.size() - 1;
  const communicator group = co_await world.split(joins ? -1 : 0, 0);
  const communicator requests = joins ? communicator() : group.lane(0);

  settings.port = 0;
  const acceptor door = world.rank() == 0 ? acceptor(executor, settings) : acceptor();
  std::array<std::int32_t, 1> port{door.port()};
  co_await world.broadcast(port, 0);
  settings.port = static_cast<std::uint16_t>(port[0]);

  std::vector<double> joining;
  std::vector<double> usual;
  std::vector<double> meanwhile;
  std::vector<double> agreeing;
  for (int round = 0; round < rounds; ++round) {
    if (!joins) {
      const auto start = clock::now();
      co_await reduce_until(requests, usual, [start] { return seconds_since(start) > 0.02; });
      const auto asked = clock::now();
      co_await group.agree(true);
      agreeing.push_back(1e3 * seconds_since(asked));
    }
    co_await world.barrier();
    communicator both;
    if (joins) {
      const auto start = clock::now();
      both = co_await join(executor, settings);
      joining.push_back(1e3 * seconds_since(start));
    } else {
      auto admitted = asio::co_spawn(executor, accept_and_admit(group, door), asio::use_future);
      co_await reduce_until(requests, meanwhile, [&admitted] {
        return admitted.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
      });
      both = admitted.get();
    }
    co_await world.barrier();
    co_await both.close();
  }

  figure_list figures{{"A join, median ms", own_percentile(joining, 50)},
                      {"A join, most ms", own_percentile(joining, 100)},
                      {"An all_reduce with no join, median ms", own_percentile(usual, 50)},
                      {"An all_reduce with no join, p99 ms", own_percentile(usual, 99)},
                      {"An all_reduce during a join, median ms", own_percentile(meanwhile, 50)},
                      {"An all_reduce during a join, p99 ms", own_percentile(meanwhile, 99)},
                      {"An all_reduce during a join, most ms", own_percentile(meanwhile, 100)},
                      {"An agree, median ms", own_percentile(agreeing, 50)}};
  for (auto& [name, value] : figures) {
    const std::span one(&value, 1);
    co_await world.all_reduce(one, one, {.op = reduce_op::max});
  }
  if (world.rank() == 0) print_figures(figures, json);
  if (group) co_await group.close();
  co_await world.close();
}

}  // namespace

int measure_joining(bool json, bool trying) {
  asio::io_context io;
  run_for_result(io, asio::co_spawn(io, time_joins(json, trying ? 2 : 100), asio::use_future));
  return 0;
}

}  // namespace convene::bench
