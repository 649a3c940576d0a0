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

/// "%3".
std::string name_node(std::size_t number);

/// For a message: a long list is cut short.
std::string name_nodes(std::span<const std::size_t> numbers);

/// "rank 2" or "ranks 2, 0", in their order.
std::string name_members(std::span<const int> ranks);

/// For instance `task "decode" (%3)`, or `all_gather (%4, %5)`.
std::string name_step(const step& s);

/// All that the ranks must have alike, in lines that can each follow "rank 3 has ".
std::string listing(const definition& g);
std::string drawing(const definition& g);

// Of the plan with that driver.
std::string listing(const definition& g, int driver);
std::string drawing(const definition& g, int driver);

}  // namespace convene::graphs
