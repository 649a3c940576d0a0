#pragma once

// Who does what in an execution.
//
// Bind order is one order of all steps, in which each comes after its inputs. Every rank follows
// it, execution after execution, and never waits for a send. So the first step that is not done, of
// the oldest execution, always has its inputs and its ranks, and no graph can deadlock.

#include <compare>
#include <vector>

#include <convene/error.hpp>

#include "graph/definition.hpp"

namespace convene::graphs {

/// A node that goes to another rank, once however often it is used there.
struct edge {
  std::size_t number;
  int from;
  int to;

  friend auto operator<=>(const edge&, const edge&) = default;
};

/// Why `g` cannot be compiled for `size` ranks, or no error.
error check_complete(const definition& g, int driver, int size);

/// Where a node is made.
inline int producer_of(const definition& g, std::size_t number, int driver) noexcept {
  return number == input_node ? driver : g.step_of(number).rank_of(number);
}

/// By node.
std::vector<edge> edges_of(const definition& g, int driver);

/// One rank's share. It has a place for each node that it makes or receives.
struct schedule {
  struct place {
    std::size_t number;
    std::size_t uses = 0;  ///< By actions, sends and outputs.
    std::vector<std::size_t> sends = {};
    bool is_output = false;
  };

  /// A task, or this rank's part in a collective.
  struct action {
    std::size_t step;
    std::vector<std::size_t> inputs = {};
    std::vector<std::size_t> results = {};
  };

  struct transfer {
    std::size_t place;
    int peer;
  };

  /// `g` is complete.
  schedule(const definition& g, int driver, int rank);

  std::vector<place> places;  ///< The driver's first is the input.
  std::vector<action> actions;
  std::vector<transfer> sends;
  std::vector<transfer> receives;
  std::vector<std::size_t> outputs;
  std::size_t distinct_outputs = 0;
};

}  // namespace convene::graphs
