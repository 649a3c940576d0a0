#pragma once

// A graph as it was built. A node's number is its place in `graph_definition::nodes`.

#include <cstdint>
#include <memory>
#include <vector>

#include <convene/graph.hpp>

namespace convene::detail {

/// The input, a task or a collective. It makes a node of each of `ranks`, for each list.
struct graph_step {
  enum class kind : std::uint8_t { input, task, all_reduce, all_gather, reduce_scatter };

  bool is_collective() const noexcept { return what != kind::input && what != kind::task; }
  std::size_t results() const noexcept { return is_collective() ? inputs.size() : 1; }

  /// Of a node that it makes.
  int rank_of(std::size_t number) const noexcept { return ranks[(number - first) % ranks.size()]; }

  kind what = kind::input;
  std::vector<int> ranks;           ///< The input's is -1.
  std::vector<std::size_t> inputs;  ///< A collective's are list after list, as its results are.
  std::size_t first = 0;            ///< The number of its first result.
  task_site where = -1;
  task_function function;
  reduce_op op = reduce_op::sum;
  bool reproducible = false;
  communicator group;
};

struct graph_definition {
  struct node {
    std::size_t step;
    bool is_static = false;
  };

  const graph_step& step_of(std::size_t number) const noexcept {
    return *steps[nodes[number].step];
  }

  std::vector<std::shared_ptr<const graph_step>> steps;  ///< In bind order. The input is first.
  std::vector<node> nodes;
  std::vector<std::size_t> outputs;
  std::size_t in_flight = graph::default_in_flight;
};

struct graph_access {
  static const graph_definition& read(const graph& g) noexcept {
    static const graph_definition empty;
    return g.definition_ ? *g.definition_ : empty;
  }

  static graph_definition& edit(graph& g) {
    if (!g.definition_) g.definition_ = std::make_unique<graph_definition>();
    return *g.definition_;
  }

  static node make_node(const graph_definition& g, std::size_t number) noexcept {
    node made;
    made.step_ = g.steps[g.nodes[number].step];
    made.number_ = number;
    return made;
  }

  static std::size_t number_of(const node& n) noexcept { return n.number_; }

  static bool has(const graph_definition& g, const node& n) noexcept {
    return n.number_ < g.nodes.size() && &g.step_of(n.number_) == n.step_.get();
  }
};

}  // namespace convene::detail

namespace convene::graphs {

using definition = detail::graph_definition;
using step = detail::graph_step;

/// The input's number.
inline constexpr std::size_t input_node = 0;

}  // namespace convene::graphs
