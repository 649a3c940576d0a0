#include "graph/printing.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/failure.hpp"
#include "graph/schedule.hpp"
#include "transfer/access.hpp"

namespace convene {

std::string_view detail::to_string(graph_step::kind what) noexcept {
  static constexpr std::array names{"input", "task", "all_reduce", "all_gather", "reduce_scatter"};
  return names[static_cast<std::size_t>(what)];
}

namespace graphs {
namespace {

constexpr std::size_t max_named_nodes = 16;

std::string list_nodes(std::span<const std::size_t> numbers) {
  return fmt::format("%{}", fmt::join(numbers, ", %"));
}

std::vector<std::size_t> results_of(const step& s) {
  std::vector<std::size_t> numbers(s.results());
  std::iota(numbers.begin(), numbers.end(), s.first);
  return numbers;
}

/// For instance `task "decode"`, or `all_reduce sum`.
std::string title_of(const step& s) {
  std::string title(to_string(s.what));
  if (!s.where.name.empty()) title += " " + transfer::quote(s.where.name);
  if (s.is_collective() && s.what != step::kind::all_gather)
    title += fmt::format(" {}{}", s.reproducible ? "reproducible " : "", to_string(s.op));
  return title;
}

std::string assignment(const step& s, std::span<const std::size_t> results,
                       std::span<const std::size_t> inputs) {
  std::string text = fmt::format("{} = {}", list_nodes(results), title_of(s));
  return inputs.empty() ? text : fmt::format("{} of {}", text, list_nodes(inputs));
}

/// The line that describes what rank `s.ranks[member]` does in the step.
std::string part_of(const step& s, std::size_t member) {
  if (!s.is_collective()) return assignment(s, results_of(s), s.inputs);
  std::vector<std::size_t> results;
  std::vector<std::size_t> inputs;
  for (std::size_t i = member; i < s.inputs.size(); i += s.ranks.size()) {
    results.push_back(s.first + i);
    inputs.push_back(s.inputs[i]);
  }
  return fmt::format("{}, among {}", assignment(s, results, inputs), name_members(s.ranks));
}

/// Escapes a user's text for a label, in which Graphviz interprets backslashes and entities.
std::string dot_text(std::string_view name) {
  const std::string quoted = transfer::quote(name);
  std::string text;
  for (std::size_t i = 1; i + 1 < quoted.size(); ++i) {
    text += quoted[i];
    if (quoted[i] == '&') text += "amp;";
    if (quoted[i] != '\\') continue;
    const bool is_literal = quoted[i + 1] == '"' || quoted[i + 1] == '\\';
    text += is_literal ? quoted[++i] : '\\';
  }
  return text;
}

std::string dot_node(const definition& g, std::size_t index, bool with_ranks) {
  const step& s = *g.steps[index];
  std::string label = s.where.name.empty() ? title_of(s) : dot_text(s.where.name);
  if (with_ranks && index > 0) label += "\\n" + name_members(s.ranks);
  const char* look = s.is_collective() ? "hexagon" : "box";
  return fmt::format("s{} [label=\"{}\", shape={}];\n", index, label, index == 0 ? "oval" : look);
}

constexpr std::string_view dot_output = "out [label=\"output\", shape=oval];\n";

/// `is_transfer(number, rank)` says whether a node travels to that rank, which is -1 for the
/// driver.
template <class Test>
std::string dot_edges(const definition& g, Test is_transfer) {
  std::string text;
  const auto draw = [&](std::size_t number, std::string_view head, bool bold) {
    text += fmt::format("  s{} -> {} [label=\" {}{}\"{}];\n", g.nodes[number].step, head,
                        name_node(number), g.nodes[number].is_static ? " (static)" : "",
                        bold ? ", style=bold" : "");
  };
  for (std::size_t index = 0; index < g.steps.size(); ++index) {
    const step& s = *g.steps[index];
    for (const std::size_t number : s.inputs)
      draw(number, fmt::format("s{}", index),
           !s.is_collective() && is_transfer(number, s.ranks[0]));
  }
  for (const std::size_t number : g.outputs) draw(number, "out", is_transfer(number, -1));
  return text;
}

}  // namespace

std::string name_node(std::size_t number) { return fmt::format("%{}", number); }

std::string name_nodes(std::span<const std::size_t> numbers) {
  if (numbers.size() <= max_named_nodes) return list_nodes(numbers);
  return fmt::format("{} and {} more", list_nodes(numbers.first(max_named_nodes)),
                     numbers.size() - max_named_nodes);
}

std::string name_members(std::span<const int> ranks) {
  if (std::ranges::is_sorted(ranks)) return core::name_ranks(ranks);
  return fmt::format("ranks {}", fmt::join(ranks, ", "));
}

std::string name_step(const step& s) {
  return fmt::format("{} ({})", title_of(s), name_nodes(results_of(s)));
}

std::string listing(const definition& g) {
  std::string text;
  for (const auto& s : g.steps) {
    text += assignment(*s, results_of(*s), s->inputs);
    text += s->first == input_node ? "\n" : fmt::format(", on {}\n", name_members(s->ranks));
  }
  for (std::size_t number = 0; number < g.nodes.size(); ++number) {
    if (g.nodes[number].is_static) text += fmt::format("a static shape for %{}\n", number);
  }
  if (!g.outputs.empty()) text += fmt::format("output {}\n", list_nodes(g.outputs));
  return text + fmt::format("at most {} in flight\n", g.in_flight);
}

std::string listing(const definition& g, int driver) {
  const std::vector<edge> edges = edges_of(g, driver);
  auto next = edges.begin();
  std::map<int, std::string> programs;
  for (const auto& s : g.steps) {
    for (std::size_t member = 0; member < s->ranks.size(); ++member)
      programs[producer_of(g, s->first + member, driver)] +=
          fmt::format("  {}\n", part_of(*s, member));
    for (; next != edges.end() && next->number < s->first + s->results(); ++next) {
      programs[next->from] += fmt::format("  send %{} to rank {}\n", next->number, next->to);
      programs[next->to] += fmt::format("  receive %{} from rank {}\n", next->number, next->from);
    }
  }
  programs[driver] += fmt::format("  output {}\n", list_nodes(g.outputs));
  std::string text;
  for (const auto& [rank, program] : programs)
    text += fmt::format("rank {}{}:\n{}", rank, rank == driver ? ", the driver" : "", program);
  return text;
}

std::string drawing(const definition& g) {
  std::string text = "digraph {\n";
  for (std::size_t index = 0; index < g.steps.size(); ++index)
    text += "  " + dot_node(g, index, true);
  if (!g.outputs.empty()) text += fmt::format("  {}", dot_output);
  return text + dot_edges(g, [](std::size_t, int) { return false; }) + "}\n";
}

std::string drawing(const definition& g, int driver) {
  // The default ranking lays out each box alone, and then edges run upwards.
  std::string text = "digraph {\n  newrank=true;\n  labeljust=l;\n";
  std::map<int, std::string> boxes;
  for (std::size_t index = 0; index < g.steps.size(); ++index) {
    const step& s = *g.steps[index];
    if (s.is_collective()) {
      text += "  " + dot_node(g, index, true);
    } else {
      boxes[producer_of(g, s.first, driver)] += "    " + dot_node(g, index, false);
    }
  }
  boxes[driver] += fmt::format("    {}", dot_output);
  for (const auto& [rank, box] : boxes) {
    text += fmt::format("  subgraph cluster_{0} {{\n    label=\"rank {0}{1}\";\n{2}  }}\n", rank,
                        rank == driver ? ", the driver" : "", box);
  }
  const auto is_transfer = [&](std::size_t number, int rank) {
    return producer_of(g, number, driver) != (rank < 0 ? driver : rank);
  };
  return text + dot_edges(g, is_transfer) + "}\n";
}

}  // namespace graphs
}  // namespace convene
