#include "graph/schedule.hpp"

#include <algorithm>
#include <unordered_map>

#include "core/sorted_set.hpp"
#include "graph/printing.hpp"
#include "transfer/composed.hpp"

namespace convene::graphs {

error check_complete(const definition& g, int driver, int size) {
  if (driver < 0 || driver >= size) return transfer::no_such_rank(driver, size, "driver");
  if (g.outputs.empty()) return error(errc::invalid_argument, "the graph has no output");
  std::vector<bool> used(g.nodes.size());
  for (const std::size_t number : g.outputs) used[number] = true;
  for (const auto& s : g.steps) {
    if (s->where.rank >= size)
      return transfer::no_such_rank(s->where.rank, size, "rank of " + name_step(*s));
    for (const std::size_t number : s->inputs) used[number] = true;
  }
  std::vector<std::size_t> dangling;
  for (std::size_t number = 0; number < used.size(); ++number) {
    if (!used[number]) dangling.push_back(number);
  }
  if (dangling.empty()) return {};
  return core::failure(errc::invalid_argument,
                       "nothing uses or outputs {}; {} is rank {}'s result of {}",
                       name_nodes(dangling), name_node(dangling[0]),
                       producer_of(g, dangling[0], driver), name_step(g.step_of(dangling[0])));
}

std::vector<edge> edges_of(const definition& g, int driver) {
  std::vector<edge> edges;
  const auto use_on = [&](int rank, std::size_t number) {
    if (const int from = producer_of(g, number, driver); from != rank)
      edges.push_back({number, from, rank});
  };
  for (const auto& s : g.steps) {
    if (s->is_collective()) continue;  // Each member's inputs are made on its own rank.
    for (const std::size_t number : s->inputs) use_on(s->where.rank, number);
  }
  for (const std::size_t number : g.outputs) use_on(driver, number);
  return core::sorted_set(std::move(edges));
}

schedule::schedule(const definition& g, int driver, int rank) {
  std::unordered_map<std::size_t, std::size_t> known;
  const auto place_of = [&](std::size_t number) {
    const auto [entry, is_new] = known.emplace(number, places.size());
    if (is_new) places.push_back({number});
    return entry->second;
  };
  const auto use = [&](std::size_t number) {
    const std::size_t index = place_of(number);
    ++places[index].uses;
    return index;
  };

  if (rank == driver) {
    place_of(input_node);
    for (const std::size_t number : g.outputs) {
      outputs.push_back(use(number));
      if (!std::exchange(places[outputs.back()].is_output, true)) ++distinct_outputs;
    }
  }
  for (std::size_t index = 1; index < g.steps.size(); ++index) {
    const step& s = *g.steps[index];
    action a{index};
    for (std::size_t i = 0; i < s.inputs.size(); ++i) {
      if (s.ranks[i % s.ranks.size()] != rank) continue;
      a.inputs.push_back(use(s.inputs[i]));
      if (i < s.results()) a.results.push_back(place_of(s.first + i));
    }
    if (!a.inputs.empty()) actions.push_back(std::move(a));
  }
  for (const edge& e : edges_of(g, driver)) {
    if (e.to == rank) receives.push_back({place_of(e.number), e.from});
    if (e.from != rank) continue;
    sends.push_back({use(e.number), e.to});
    places[sends.back().place].sends.push_back(sends.size() - 1);
  }
}

}  // namespace convene::graphs
