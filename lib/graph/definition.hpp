#pragma once

// A graph as the user built it. A *step* is the input, a task or a collective, and a *node* is one
// tensor that a step makes on one rank. A node's number is its index in `graph_definition::nodes`.

#include <cstdint>
#include <memory>
#include <vector>

#include <convene/graph.hpp>

namespace convene::detail {

/// A step makes one node on each of `ranks`. A collective does so for each of its input lists.
struct graph_step {
  enum class kind : std::uint8_t { input, task, all_reduce, all_gather, reduce_scatter };

  bool is_collective() const noexcept { return what != kind::input && what != kind::task; }
  std::size_t results() const noexcept { return is_collective() ? inputs.size() : 1; }

  /// The rank of node `number`, which must be one of this step's results.
  int rank_of(std::size_t number) const noexcept { return ranks[(number - first) % ranks.size()]; }

  kind what = kind::input;
  std::vector<int> ranks;           ///< {-1} for the input, since the driver is not yet known.
  std::vector<std::size_t> inputs;  ///< Node numbers. A collective's go list by list, like results.
  std::size_t first = 0;            ///< The number of its first result. The others follow it.
  task_site where = -1;
  task_function function;
  reduce_op op = reduce_op::sum;
  bool reproducible = false;
  communicator group;  ///< The communicator that the user gave for a collective, if any.
};

struct graph_definition {
  struct node {
    std::size_t step;
    bool is_static = false;  ///< The user has called `set_static_shape` on it.
  };

  const graph_step& step_of(std::size_t number) const noexcept {
    return *steps[nodes[number].step];
  }

  std::vector<std::shared_ptr<const graph_step>> steps;  ///< In bind order. The input is first.
  std::vector<node> nodes;
  std::vector<std::size_t> outputs;
  std::size_t in_flight = graph::default_in_flight;
};

/// The library's access to the private state of graphs and nodes.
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

  /// Whether `n` is a node of `g`. The copies of a graph share its steps, and so its nodes.
  static bool has(const graph_definition& g, const node& n) noexcept {
    return n.number_ < g.nodes.size() && &g.step_of(n.number_) == n.step_.get();
  }
};

}  // namespace convene::detail

namespace convene::graphs {

using definition = detail::graph_definition;
using step = detail::graph_step;

/// The node number of the graph's input.
inline constexpr std::size_t input_node = 0;

}  // namespace convene::graphs
