#pragma once

// Graphs and plans in words, and in the DOT language.

#include <span>
#include <string>
#include <string_view>

#include "graph/definition.hpp"

namespace convene::detail {

std::string_view to_string(graph_step::kind what) noexcept;

}  // namespace convene::detail

namespace convene::graphs {

/// For instance "%3".
std::string name_node(std::size_t number);

/// For instance "%3, %4". A long list is truncated, since this is for error messages.
std::string name_nodes(std::span<const std::size_t> numbers);

/// "rank 2" or "ranks 2, 0", in their order.
std::string name_members(std::span<const int> ranks);

/// For instance `task "decode" (%3)`, or `all_gather (%4, %5)`.
std::string name_step(const step& s);

/// The text of a graph, which `compile` compares across ranks. So it holds all that must be equal,
/// in lines that can each follow "rank 3 has " in an error message.
std::string listing(const definition& g);
std::string drawing(const definition& g);

// The text and the drawing of a plan, which show what each rank does.
std::string listing(const definition& g, int driver);
std::string drawing(const definition& g, int driver);

}  // namespace convene::graphs
