// Building, printing and compiling.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "graph/plans.hpp"

namespace convene::test {
namespace {

/// The message of what `call` throws, which must have that code.
template <class Call>
std::string rejection_of(const Call& call, errc code = errc::invalid_argument) try {
  call();
  return "nothing was thrown";
} catch (const exception& e) {
  CHECK(e.error() == code);
  return e.what();
}

TEST_CASE("a collective's lists are checked in order, and the offenders named") {
  graph g;
  const node x = g.input();
  const node a = g.task(0, same, x);
  const node b = g.task(1, same, x);
  const node c = g.task(2, same, x);
  const node a2 = g.task(0, same, x);
  graph other;
  const node foreign = other.task(0, same, other.input());
  const std::string before = to_string(g);
  const auto lists = [&](const std::vector<std::vector<node>>& all) {
    return rejection_of([&] { g.all_reduce_lists(all); });
  };

  CHECK(lists({}) == "all_reduce: there are no lists");
  CHECK(lists({std::vector<node>()}) == "all_reduce: there are no nodes");
  CHECK(lists({{a, b}, {}}) == "all_reduce: list 1: there are no nodes");
  CHECK(lists({{a, a, foreign, node()}}) == "all_reduce: entries 2, 3 are not nodes of this graph");
  CHECK(lists({{x, a, b, a, b}, {a}}) == "all_reduce: list 0: it names %1, %2 more than once");
  CHECK(lists({{a, a2, x}}) ==
        "all_reduce: entry 2 is the input, which has no rank: give it to a task");
  CHECK(lists({{a, b}, {a, a2, b}}) == "all_reduce: list 1: it has more than one node of rank 0");
  CHECK(lists({{a, b}, {a2, b}, {c}}) ==
        "all_reduce: list 2: its length is 1, but that of list 0 is 2");
  CHECK(lists({{a, b}, {a2, c}}) ==
        "all_reduce: list 1: it has other ranks than list 0: 0 2, against 0 1");
  CHECK(lists({{a, b}, {b, a2}}) ==
        "all_reduce: list 1: it has its ranks in another order than list 0: 1 0, against 0 1");
  CHECK(rejection_of([&] { g.all_gather({a, a}); }) == "all_gather: it names %1 more than once");
  CHECK(rejection_of([&] { g.reduce_scatter({a, b}, {.op = static_cast<reduce_op>(9)}); }) ==
        "reduce_scatter: the reduction is 9, which is not one");
  const two_ranks ranks;
  CHECK(rejection_of([&] { g.all_gather({a, b, c}, ranks.world[0]); }) ==
        "all_gather: the communicator's size is 2, but the nodes are of ranks 0, 1, 2");
  CHECK(to_string(g) == before);
}

TEST_CASE("tasks, outputs and settings are checked") {
  graph g;
  const node x = g.input();
  const auto first = [](std::span<const tensor> in) { return in[0]; };
  CHECK(rejection_of([&] { g.input(); }) == "input: the graph has one already");
  CHECK(rejection_of([&] { g.task(-1, same, x); }) == "task: the rank is -1");
  CHECK(rejection_of([&] { g.task(0, same, node()); }) ==
        "task: entry 0 is not a node of this graph");
  CHECK(rejection_of([&] { g.task(0, first, std::vector<node>()); }) == "task: there are no nodes");
  CHECK(rejection_of([&] { g.output({x, node()}); }) ==
        "output: entry 1 is not a node of this graph");
  CHECK(rejection_of([&] { g.set_static_shape({}); }).starts_with("set_static_shape: it is not"));
  CHECK(rejection_of([&] { g.set_in_flight(0); }).ends_with("must be from 1 to 1024"));
  CHECK(rejection_of([&] { g.set_in_flight(1025); }, errc::limit_exceeded).ends_with("to 1024"));
  CHECK(rejection_of([&] { g.task({0, std::string(201, 'n')}, same, x); }, errc::limit_exceeded)
            .ends_with("only 200"));

  graph copy = g;
  const node later = copy.task(0, same, x);
  g.task(0, same, x);
  CHECK(rejection_of([&] { g.output(later); }).ends_with("not a node of this graph"));
  CHECK(rejection_of([&] { plan().serve(asio::detached); }) == "serve: the plan is empty");
  CHECK(rejection_of([&] { compile({}, g, 0, asio::detached); }).starts_with("compile: "));
}

TEST_CASE("a graph of the largest size runs") {
  ranks r(2);
  graph g;
  node last = g.input();
  for (std::size_t i = 1; i < graph::max_nodes; ++i)
    last = g.task(i / 64 % 2 == 0 ? 0 : 1, add_one, last);
  CHECK(
      rejection_of([&] { g.task(0, same, last); }, errc::limit_exceeded).ends_with("65536 nodes"));
  g.output(last);
  r.start(g);
  CHECK(r.value_for(0) == 65535);
}

graph small_model() {
  graph g;
  const node x = g.input();
  const node a = g.task({1, "a \"b\"\\N&\n"}, same, x);
  const node b = g.task(2, same, a);
  g.set_static_shape(a);
  g.output(g.all_reduce({b, a}, {.op = reduce_op::max}));
  return g;
}

TEST_CASE("a graph and its plan are printed") {
  ranks r(3);
  r.start(small_model());
  CHECK(to_string(small_model()) == R"(%0 = input
%1 = task "a \"b\"\\N&\n" of %0, on rank 1
%2 = task of %1, on rank 2
%3, %4 = all_reduce max of %2, %1, on ranks 2, 1
a static shape for %1
output %3, %4
at most 10 in flight
)");
  CHECK(to_string(r.plans[2]) == R"(rank 0, the driver:
  %0 = input
  send %0 to rank 1
  receive %3 from rank 2
  receive %4 from rank 1
  output %3, %4
rank 1:
  receive %0 from rank 0
  %1 = task "a \"b\"\\N&\n" of %0
  send %1 to rank 2
  %4 = all_reduce max of %1, among ranks 2, 1
  send %4 to rank 0
rank 2:
  receive %1 from rank 1
  %2 = task of %1
  %3 = all_reduce max of %2, among ranks 2, 1
  send %3 to rank 0
)");
  const std::string label = R"(label="a \"b\"\\N&amp;\\n)";
  CHECK(has(to_graphviz(small_model()), label + R"(\nrank 1", shape=box])"));
  const std::string picture = to_graphviz(r.plans[0]);
  CHECK(has(picture, "label=\"rank 1\";\n    s1 [" + label));
  CHECK(has(picture, R"-(s1 -> s2 [label=" %1 (static)", style=bold];)-"));
  CHECK(has(picture, R"(s2 -> s3 [label=" %2"];)"));
}

TEST_CASE("compile rejects an incomplete graph on every rank") {
  ranks r(3);
  graph g;
  r.expect_rejection({g, g, g}, errc::invalid_argument, "the graph has no output");
  const node x = g.input();
  const std::vector<node> sums = g.all_reduce({g.task(0, same, x), g.task(1, same, x)});
  g.output(sums[0]);
  graph whole = g;
  whole.output(sums[1]);
  r.expect_rejection({whole, whole, g}, errc::invalid_argument,
                     "on rank 2, nothing uses or outputs %4; %4 is rank 1's result of all_reduce");
  r.expect_rejection({whole, whole, whole}, errc::invalid_argument, "the driver is 3", {3, 3, 3});
  g = whole;
  g.output(g.task({3, "far"}, same, x));
  r.expect_rejection({g, g, g}, errc::invalid_argument, R"(the rank of task "far" (%5) is 3)");
  r.start(whole);
  CHECK(r.value_for(2) == 4);
}

TEST_CASE("compile shows where the ranks' graphs differ") {
  ranks r(3);
  const graph usual = small_model();
  r.expect_rejection({usual, usual, usual}, errc::mismatch,
                     "rank 0 has rank 0 as the driver, but rank 1 has rank 1 as the driver",
                     {0, 1, 0});
  r.expect_rejection(
      {relay(1, same), relay(1, same), relay(2, same)}, errc::mismatch,
      "rank 0 has %1 = task of %0, on rank 1, but rank 2 has %1 = task of %0, on rank 2");
  graph deeper = usual;
  deeper.set_in_flight(100);
  r.expect_rejection({usual, deeper, usual}, errc::mismatch, "rank 1 has at most 100 in flight");
  r.start(usual);
  CHECK(r.value_for(5) == 5);
}

TEST_CASE("a collective's communicator is one of exactly its ranks") {
  ranks r(3);
  const auto gather_on = [](const communicator& group) {
    graph g;
    const node x = g.input();
    g.output(g.all_gather({g.task(1, same, x), g.task(2, add_one, x)}, group));
    return g;
  };
  const auto split = [&r](const std::array<int, 3>& colors) {
    std::array<communicator, 3> groups;
    for (std::size_t i = 0; i < 3; ++i) {
      r.world[i].split(colors[i], -static_cast<int>(i),
                       [&groups, i](const error&, const communicator& made) { groups[i] = made; });
    }
    r.settle();
    return groups;
  };
  const auto right = split({-1, 0, 0});
  const auto wrong = split({0, 0, -1});
  const std::vector<communicator> apart = local_world(r.io.get_executor(), 2);
  const std::string text = "for all_gather (%3, %4), ranks 1, 2 must all give one communicator";
  for (const auto& [one, two] :
       {std::pair(right[1], communicator()), std::pair(wrong[1], right[2]),
        std::pair(right[1], right[1]), std::pair(wrong[1], communicator())}) {
    r.expect_rejection({gather_on({}), gather_on(one), gather_on(two)}, errc::mismatch, text);
  }

  const bool is_apart = GENERATE(false, true);
  r.start({gather_on({}), gather_on(is_apart ? apart[1] : right[1]),
           gather_on(is_apart ? apart[0] : right[2])});
  const call_result gathered = r.execute(7);
  REQUIRE(gathered.outputs.size() == 2);
  CHECK(std::ranges::equal(gathered.outputs[0].as<int>(), std::array{8, 7}));
}

TEST_CASE("plans on two openings of one lane may be given the same communicator") {
  ranks r(2);
  const std::vector<communicator> whole = r.world;
  std::vector<graph> graphs(2);
  for (std::size_t i = 0; graph & g : graphs) {
    const node x = g.input();
    g.output(g.all_reduce({g.task(0, same, x), g.task(1, same, x)}, {}, whole[i++]));
  }
  for (int opening = 0; opening < 2; ++opening) {
    const std::vector<plan> earlier = r.plans;
    r.world = {whole[0].lane(5), whole[1].lane(5)};
    r.start(graphs);
    CHECK(r.value_for(2) == 4);
    r.world = whole;
    r.settle();
  }
}

TEST_CASE("a plan runs on the deepest lane that compile takes") {
  ranks r(2);
  graph g;
  const node x = g.input();
  g.output(g.all_reduce({g.task(0, same, x), g.task(1, same, x)}));
  const auto descend = [&r] {
    for (communicator& each : r.world) each = each.lane(0);
  };
  for (int depth = 0; depth < 28; ++depth) descend();
  r.start(g);
  CHECK(r.value_for(2) == 4);
  descend();
  r.expect_rejection({g, g}, errc::limit_exceeded, "only 28 deep");
}

}  // namespace
}  // namespace convene::test
