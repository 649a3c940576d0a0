#pragma once

#include <convene/detail/asio_guard.hpp>
// The rest come after it, since an old Asio lacks some of its headers.
#include <concepts>
#include <cstddef>
#include <initializer_list>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <asio/any_io_executor.hpp>

#include <convene/communicator.hpp>
#include <convene/detail/task_function.hpp>

namespace convene {

namespace detail {
struct graph_access;
struct graph_definition;
struct graph_step;
}  // namespace detail

/// A tensor that each execution of a graph has: the input, or a result of a task or a collective.
/// It belongs to the graph that made it, and to later copies of that.
class node {
 public:
  /// An empty one, which no graph takes.
  node() noexcept = default;

  explicit operator bool() const noexcept { return step_ != nullptr; }

  /// The rank that makes it, or -1 for the input and for an empty node.
  int rank() const noexcept;

  friend bool operator==(const node&, const node&) noexcept = default;

 private:
  friend struct detail::graph_access;

  std::shared_ptr<const detail::graph_step> step_;  // The step that makes this node.
  std::size_t number_ = 0;                          // The node's index in its graph.
};

/// Where a task runs: `1`, `{1, "decode"}` or `{1, "decode", pool.get_executor()}`.
// It is no aggregate, because g++ 12 would destroy one twice in a `co_await` expression.
struct task_site {
  task_site(int on, std::string called = {}, asio::any_io_executor by = {}) noexcept
      : rank(on), name(std::move(called)), executor(std::move(by)) {}
  task_site(int on, asio::any_io_executor by) noexcept : rank(on), executor(std::move(by)) {}

  int rank;

  /// For errors and for printing.
  std::string name;

  /// Unset, the task runs on the communicator's executor, and holds that while it computes. Only
  /// the task's own rank uses it, and its context must outlive the plan's executions there.
  asio::any_io_executor executor;
};

/// A dataflow graph over the ranks of a communicator, for `compile`. Every rank builds the same
/// one, and calls only its own tasks. A copy can grow apart, but shares the functions.
///
/// A function that rejects its arguments throws `exception` and leaves the graph as it was:
/// `limit_exceeded` past a limit here, or else `invalid_argument`. All reject an empty node, and
/// one of another graph.
class graph {
 public:
  static constexpr std::size_t max_nodes = 65536;
  static constexpr std::size_t max_name_bytes = 200;
  static constexpr std::size_t default_in_flight = 10;
  static constexpr std::size_t max_in_flight = 1024;

  graph() noexcept;
  graph(const graph& other);
  graph(graph&& other) noexcept;
  graph& operator=(graph other) noexcept;
  ~graph();

  /// What `plan::execute` is given. A graph has one.
  node input();

  /// Binds `function` to a rank, after all that is bound there already. It is called with a
  /// `tensor` for each input, and returns a `tensor` or an `asio::awaitable<tensor>`.
  ///
  /// Tensors are shared, not copied. So it must not change its inputs, nor a tensor that it has
  /// returned and that the plan still shares. What it throws fails that execution only.
  template <class Function, std::same_as<node>... Nodes>
    requires(sizeof...(Nodes) > 0) && detail::task_of<Function, detail::argument_for<Nodes>...>
  node task(task_site where, Function function, const Nodes&... inputs) {
    return add_task(std::move(where),
                    detail::task_of_each(std::move(function), std::index_sequence_for<Nodes...>()),
                    {inputs...});
  }

  /// The same, for a function that takes all its inputs as one vector or span of tensors.
  template <detail::task_of<std::vector<tensor>&> Function>
  node task(task_site where, Function function, const std::vector<node>& inputs) {
    return add_task(std::move(where), detail::task_of_all(std::move(function)), inputs);
  }

  // A collective takes one node of each rank that takes part, and gives one for each, in the same
  // order. It is bound after all that is bound on those ranks already. Its results are allocated,
  // and their shapes may change between executions. Of `opts` it uses `op` and `reproducible`.
  //
  // `group` is a communicator of exactly the ranks that take part, in any order, which is then that
  // of the pieces of an all-gather or a reduce-scatter. Other ranks leave it empty. The plan uses a
  // lane of it. If none gives one, `compile` makes one in the order of the inputs.

  std::vector<node> all_reduce(const std::vector<node>& inputs, const options& opts = {},
                               const communicator& group = {});

  /// One operation for several lists, which name the same ranks in the same order. Their tensors
  /// have one dtype and any shapes. It gives a list for each.
  std::vector<std::vector<node>> all_reduce_lists(const std::vector<std::vector<node>>& lists,
                                                  const options& opts = {},
                                                  const communicator& group = {});

  /// As `all_gather_tensor`: concatenates along dimension 0.
  std::vector<node> all_gather(const std::vector<node>& inputs, const communicator& group = {});

  /// As `reduce_scatter_tensor`: reduces, and divides along dimension 0.
  std::vector<node> reduce_scatter(const std::vector<node>& inputs, const options& opts = {},
                                   const communicator& group = {});

  /// Appends to what `plan::execute` yields.
  void output(const std::vector<node>& results);
  void output(std::initializer_list<node> results) { output(std::vector<node>(results)); }
  void output(const node& result) { output({result}); }

  /// Promises that `value` keeps the dtype, shape and kind of device that it first has. An
  /// execution in which it does not fails with `mismatch`, and nothing gets that tensor.
  void set_static_shape(const node& value);

  /// How many executions may overlap, from 1 to `max_in_flight`. Further ones wait their turn.
  void set_in_flight(std::size_t executions);

 private:
  friend struct detail::graph_access;

  node add_task(task_site where, detail::task_function function, const std::vector<node>& inputs);

  std::unique_ptr<detail::graph_definition> definition_;
};

/// A line for each step, in which `%3` is the fourth node that was made.
std::string to_string(const graph& g);

/// In the DOT language.
std::string to_graphviz(const graph& g);

}  // namespace convene
