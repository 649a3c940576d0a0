#include "harness.hpp"

#include <algorithm>
#include <numeric>
#include <thread>

#include <fmt/format.h>

#include "report.hpp"
#include "statistics.hpp"

namespace convene::bench {
namespace {

constexpr double least_batch_seconds = 100e-6;
// Many time slices, so that the barrier between batches is a small part.
constexpr double least_crowded_batch_seconds = 0.02;
// Many calls for each request, so that starting the requests is a small part.
constexpr double least_serving_batch_seconds = 2e-3;
constexpr std::size_t least_batches = 5;

double mean_of(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

double least_seconds(const plan& p) {
  if (p.crowded) return least_crowded_batch_seconds;
  return p.requests > 0 ? least_serving_batch_seconds : least_batch_seconds;
}

/// `loads` has a workload for each request, or only one.
measurement measure_one(const plan& p, contender& library, std::span<workload> loads) {
  const workload& w = loads.front();
  const auto run = [&](int times, int root) {
    return p.requests > 0 ? library.serve(loads, times) : library.time(w, times, root);
  };
  const auto batch = [&](int times) { return library.greatest(run(times, 0)); };
  for (workload& load : loads) load.fill(0);
  batch(w.size);  // Touches the pages, and makes lazy connections.
  int times = 1;
  while (std::min(batch(times), batch(times)) < least_seconds(p)) times *= 2;
  const bool rooted = w.op == operation::reduce || w.op == operation::broadcast ||
                      w.op == operation::gather || w.op == operation::scatter;
  if (rooted || p.crowded) times = (times + w.size - 1) / w.size * w.size;

  std::vector<double> batches;
  for (double total = 0; batches.size() < least_batches || total < p.time_per_size.count();) {
    total += batches.emplace_back(batch(times));
  }

  const int root = w.size - 1;
  for (workload& load : loads) load.fill(root);
  run(1, root);
  std::size_t wrong = 0;
  for (const workload& load : loads) wrong += load.count_wrong(root);
  const int calls = times * (w.op == operation::ping_pong ? 2 : static_cast<int>(loads.size()));
  return {.seconds = (p.crowded ? mean_of(batches) : median_of(batches)) / calls,
          .wrong = static_cast<std::size_t>(library.greatest(static_cast<double>(wrong)))};
}

}  // namespace

int measure(const plan& p, contender& library) {
  if (p.op == operation::ping_pong && library.size() < 2)
    throw std::invalid_argument("ping_pong needs two ranks");
  std::optional<report> table;
  if (library.rank() == 0) table.emplace(p, library.size());
  const auto make_buffer = [&](const shape& extents) {
    return p.allocate ? library.allocate(p.type, extents) : tensor(p.type, extents);
  };
  // It has the rank's affinity, so pinned ranks each share their core with one.
  std::jthread computing;
  if (p.crowded) {
    computing = std::jthread([](const std::stop_token& stop) {
      while (!stop.stop_requested()) continue;
    });
  }
  bool all_right = true;
  for (const std::size_t bytes : p.sizes) {
    row r;
    for (const bool in_place : {false, true}) {
      if (in_place && !(p.in_place_too && workload::can_be_in_place(p.op))) break;
      std::vector<workload> loads;
      while (std::ssize(loads) < std::max(p.requests, 1))
        loads.emplace_back(p, bytes, in_place, library.rank(), library.size(), make_buffer);
      const workload& w = loads.front();
      r.bytes = w.bytes();
      r.count = w.piece;
      r.bus_factor = w.bus_factor();
      const measurement m = measure_one(p, library, loads);
      (in_place ? r.in_place.emplace() : r.out_of_place) = m;
      all_right = all_right && m.wrong == 0;
    }
    if (table) table->add(r);
  }
  if (table) table->finish();
  return all_right ? 0 : 1;
}

int run_main(int argc, char** argv, const std::function<int(const plan&)>& body) {
  try {
    const auto parsed = parse_plan(argc, argv);
    return std::holds_alternative<int>(parsed) ? std::get<int>(parsed)
                                               : body(std::get<plan>(parsed));
  } catch (const std::exception& e) {
    fmt::print(stderr, "{}\n", e.what());
    return 1;
  }
}

}  // namespace convene::bench
