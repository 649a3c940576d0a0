// Building a graph, and the checks that can be made while it is built.

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "graph/definition.hpp"
#include "graph/printing.hpp"
#include "tensor/checks.hpp"

namespace convene {
namespace graphs {
namespace {

using detail::graph_access;

/// Names the argument that is being checked, as the prefix of an error: "all_reduce: list 2: ...".
struct binding {
  template <class... Args>
  [[noreturn]] void reject(fmt::format_string<Args...> format, Args&&... args) const {
    core::raise(errc::invalid_argument, "{}: {}", what,
                fmt::format(format, std::forward<Args>(args)...));
  }

  std::string what;
};

template <class Test>
std::vector<int> entries_where(const std::vector<node>& list, Test test) {
  std::vector<int> found;
  for (std::size_t i = 0; i < list.size(); ++i) {
    if (test(list[i])) found.push_back(static_cast<int>(i));
  }
  return found;
}

std::string name_entries(const std::vector<int>& sorted) {
  return core::name_ranks(sorted, "entry", "entries");
}

/// Returns the values that occur more than once in `all`, sorted and without repeats.
template <class T>
std::vector<T> repeated_in(std::vector<T> all) {
  std::ranges::sort(all);
  std::vector<T> repeated;
  for (std::size_t i = 1; i < all.size(); ++i) {
    if (all[i] == all[i - 1] && (repeated.empty() || repeated.back() != all[i]))
      repeated.push_back(all[i]);
  }
  return repeated;
}

std::vector<std::size_t> numbers_of(const definition& g, const std::vector<node>& list,
                                    const binding& b) {
  if (list.empty()) b.reject("there are no nodes");
  const auto foreign =
      entries_where(list, [&g](const node& n) { return !graph_access::has(g, n); });
  if (!foreign.empty()) {
    b.reject("{} {} of this graph", name_entries(foreign),
             foreign.size() == 1 ? "is not a node" : "are not nodes");
  }
  std::vector<std::size_t> numbers(list.size());
  std::ranges::transform(list, numbers.begin(), graph_access::number_of);
  return numbers;
}

/// Checks one list of inputs, and appends it to the collective `s`.
void bind_list(const definition& g, const std::vector<node>& list, const binding& b, step& s) {
  const std::vector<std::size_t> numbers = numbers_of(g, list, b);
  if (const auto twice = repeated_in(numbers); !twice.empty())
    b.reject("it names {} more than once", name_nodes(twice));
  const auto unbound = entries_where(list, [](const node& n) { return n.rank() < 0; });
  if (!unbound.empty())
    b.reject("{} is the input, which has no rank: give it to a task", name_entries(unbound));
  std::vector<int> ranks(list.size());
  std::ranges::transform(list, ranks.begin(), &node::rank);
  if (const auto twice = repeated_in(ranks); !twice.empty())
    b.reject("it has more than one node of {}", core::name_ranks(twice));

  if (s.ranks.empty()) s.ranks = ranks;
  if (ranks.size() != s.ranks.size())
    b.reject("its length is {}, but that of list 0 is {}", ranks.size(), s.ranks.size());
  if (ranks != s.ranks) {
    b.reject(
        "it has {} than list 0: {}, against {}",
        std::ranges::is_permutation(ranks, s.ranks) ? "its ranks in another order" : "other ranks",
        fmt::join(ranks, " "), fmt::join(s.ranks, " "));
  }
  s.inputs.insert(s.inputs.end(), numbers.begin(), numbers.end());
}

/// Adds the step and its nodes to `g`. Returns the number of its first result.
std::size_t append(definition& g, step s) {
  const std::size_t first = s.first = g.nodes.size();
  const std::size_t results = s.results();
  if (results > graph::max_nodes - first) {
    core::raise(errc::limit_exceeded, "{}: a graph may have only {} nodes", to_string(s.what),
                graph::max_nodes);
  }
  g.steps.push_back(std::make_shared<const step>(std::move(s)));
  g.nodes.resize(first + results, {g.steps.size() - 1});
  return first;
}

std::vector<std::vector<node>> bind_collective(graph& target, step::kind what,
                                               const std::vector<std::vector<node>>& lists,
                                               const options& opts, const communicator& group) {
  definition& g = graph_access::edit(target);
  const binding whole{std::string(to_string(what))};
  if (lists.empty()) whole.reject("there are no lists");
  step s;
  s.what = what;
  s.op = opts.op;
  s.reproducible = opts.reproducible;
  s.group = group;
  for (std::size_t i = 0; i < lists.size(); ++i) {
    bind_list(g, lists[i],
              lists.size() == 1 ? whole : binding{fmt::format("{}: list {}", whole.what, i)}, s);
  }
  if (const error fault = kernels::check_reduction(s.op)) whole.reject("{}", fault.message());
  if (group && group.size() != std::ssize(s.ranks)) {
    whole.reject("the communicator's size is {}, but the nodes are of {}", group.size(),
                 name_members(s.ranks));
  }

  std::size_t number = append(g, std::move(s));
  std::vector<std::vector<node>> results = lists;
  for (std::vector<node>& list : results) {
    for (node& result : list) result = graph_access::make_node(g, number++);
  }
  return results;
}

}  // namespace
}  // namespace graphs

using detail::graph_access;
using step_kind = graphs::step::kind;

int node::rank() const noexcept { return step_ ? step_->rank_of(number_) : -1; }

graph::graph() noexcept = default;
graph::graph(graph&& other) noexcept = default;
graph::~graph() = default;

graph::graph(const graph& other)
    : definition_(std::make_unique<graphs::definition>(graph_access::read(other))) {}

graph& graph::operator=(graph other) noexcept {
  definition_.swap(other.definition_);
  return *this;
}

node graph::input() {
  graphs::definition& g = graph_access::edit(*this);
  if (!g.steps.empty()) core::raise(errc::invalid_argument, "input: the graph has one already");
  graphs::step s;
  s.ranks = {-1};
  return graph_access::make_node(g, graphs::append(g, std::move(s)));
}

node graph::add_task(task_site where, detail::task_function function,
                     const std::vector<node>& inputs) {
  graphs::definition& g = graph_access::edit(*this);
  const graphs::binding b{"task"};
  if (where.rank < 0) b.reject("the rank is {}", where.rank);
  if (where.name.size() > max_name_bytes) {
    core::raise(errc::limit_exceeded, "task: the name has {} bytes, but may have only {}",
                where.name.size(), max_name_bytes);
  }
  graphs::step s;
  s.what = step_kind::task;
  s.ranks = {where.rank};
  s.inputs = graphs::numbers_of(g, inputs, b);
  s.where = std::move(where);
  s.function = std::move(function);
  return graph_access::make_node(g, graphs::append(g, std::move(s)));
}

std::vector<node> graph::all_reduce(const std::vector<node>& inputs, const options& opts,
                                    const communicator& group) {
  return all_reduce_lists({inputs}, opts, group).front();
}

std::vector<std::vector<node>> graph::all_reduce_lists(const std::vector<std::vector<node>>& lists,
                                                       const options& opts,
                                                       const communicator& group) {
  return graphs::bind_collective(*this, step_kind::all_reduce, lists, opts, group);
}

std::vector<node> graph::all_gather(const std::vector<node>& inputs, const communicator& group) {
  return graphs::bind_collective(*this, step_kind::all_gather, {inputs}, {}, group).front();
}

std::vector<node> graph::reduce_scatter(const std::vector<node>& inputs, const options& opts,
                                        const communicator& group) {
  return graphs::bind_collective(*this, step_kind::reduce_scatter, {inputs}, opts, group).front();
}

void graph::output(const std::vector<node>& results) {
  graphs::definition& g = graph_access::edit(*this);
  const std::vector<std::size_t> numbers = graphs::numbers_of(g, results, {"output"});
  g.outputs.insert(g.outputs.end(), numbers.begin(), numbers.end());
}

void graph::set_static_shape(const node& value) {
  graphs::definition& g = graph_access::edit(*this);
  if (!graph_access::has(g, value))
    core::raise(errc::invalid_argument, "set_static_shape: it is not a node of this graph");
  g.nodes[graph_access::number_of(value)].is_static = true;
}

void graph::set_in_flight(std::size_t executions) {
  if (executions == 0 || executions > max_in_flight) {
    core::raise(executions == 0 ? errc::invalid_argument : errc::limit_exceeded,
                "set_in_flight: the limit is {}, but must be from 1 to {}", executions,
                max_in_flight);
  }
  graph_access::edit(*this).in_flight = executions;
}

std::string to_string(const graph& g) { return graphs::listing(graph_access::read(g)); }

std::string to_graphviz(const graph& g) { return graphs::drawing(graph_access::read(g)); }

}  // namespace convene
