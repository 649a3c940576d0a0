#pragma once

// What each rank does in one execution of a graph.
//
// Bind order is one order of all steps, in which each comes after its inputs. Every rank follows
// it, execution after execution, and never waits for a send. So the first step that is not done, of
// the oldest execution, always has its inputs and its ranks, and no graph can deadlock.

#include <compare>
#include <vector>

#include <convene/error.hpp>

#include "graph/definition.hpp"

namespace convene::graphs {

/// A node that is sent to another rank. It is sent once, however often it is used there.
struct edge {
  std::size_t number;
  int from;
  int to;

  friend auto operator<=>(const edge&, const edge&) = default;
};

/// Returns an error if `g` cannot be compiled for `size` ranks.
error check_complete(const definition& g, int driver, int size);

/// The rank that makes node `number`.
inline int producer_of(const definition& g, std::size_t number, int driver) noexcept {
  return number == input_node ? driver : g.step_of(number).rank_of(number);
}

/// The edges of all ranks, sorted by node number.
std::vector<edge> edges_of(const definition& g, int driver);

/// One rank's share of a graph. It has a *place* for each node that the rank makes or receives, and
/// its actions, transfers and outputs refer to nodes by their index in `places`.
struct schedule {
  struct place {
    std::size_t number;                   ///< The node's number in the graph.
    std::size_t uses = 0;                 ///< How often actions, sends and outputs use it.
    std::vector<std::size_t> sends = {};  ///< Indices into `schedule::sends`.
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

  /// `g` must have passed `check_complete`.
  schedule(const definition& g, int driver, int rank);

  std::vector<place> places;  ///< On the driver, place 0 is the input.
  std::vector<action> actions;
  std::vector<transfer> sends;
  std::vector<transfer> receives;
  std::vector<std::size_t> outputs;
  std::size_t distinct_outputs = 0;
};

}  // namespace convene::graphs
