// Graphs on every link, algorithm and backend.

#include <asio/thread_pool.hpp>

#include <convene/plan.hpp>

#include "graph/recipe.hpp"
#include "support/memory.hpp"
#include "transfer/samples.hpp"

namespace convene::test {
namespace {

using tensors = std::vector<tensor>;

tensor tensor_from(const numbers& values, device where) {
  const tensor made(dtype::int32, shape(values.size()));
  std::ranges::copy(values, made.as<std::int32_t>().begin());
  return placed(where, made);
}

std::vector<numbers> numbers_in(const tensors& all) {
  std::vector<numbers> result;
  for (const tensor& t : all) {
    numbers& values = result.emplace_back(t.size());
    if (t.device().is_host()) {
      std::ranges::copy(t.as<std::int32_t>(), values.begin());
    } else if (!t.empty()) {
      download(values, t);
    }
  }
  return result;
}

node bind_task(graph& g, const recipe::item& task, const std::vector<node>& inputs, device where,
               asio::thread_pool& pool) {
  const auto compute = [&task, where](const tensors& in) {
    return tensor_from(result_of_task(task, numbers_in(in)), where);
  };
  task_site opts = task.ranks[0];
  if (task.what == recipe::kind::computed || task.salt % 4 == 0)
    opts.executor = pool.get_executor();
  if (task.what != recipe::kind::coroutine) return g.task(opts, compute, inputs);
  const auto slowly = [&task, compute](const tensors& in) -> asio::awaitable<tensor> {
    co_await pause(std::chrono::microseconds(task.salt % 3 * 50));
    co_return compute(in);
  };
  return g.task(opts, slowly, inputs);
}

void bind_collective(graph& g, const recipe::item& c, const std::vector<node>& inputs,
                     const communicator& group, std::vector<node>& nodes) {
  const options opts{.op = c.op};
  std::vector<std::vector<node>> lists;
  for (auto it = inputs.begin(); it != inputs.end(); it += std::ssize(c.ranks))
    lists.emplace_back(it, it + std::ssize(c.ranks));
  if (c.what == recipe::kind::all_reduce) lists = g.all_reduce_lists(lists, opts, group);
  if (c.what == recipe::kind::all_gather) lists = {g.all_gather(inputs, group)};
  if (c.what == recipe::kind::reduce_scatter) lists = {g.reduce_scatter(inputs, opts, group)};
  for (const std::vector<node>& list : lists) nodes.insert(nodes.end(), list.begin(), list.end());
}

asio::awaitable<graph> build(communicator world, const recipe& r, asio::thread_pool& pool) {
  graph g;
  std::vector<node> nodes{g.input()};
  for (const recipe::item& each : r.items) {
    std::vector<node> inputs;
    inputs.reserve(each.inputs.size());
    for (const std::size_t number : each.inputs) inputs.push_back(nodes[number]);
    communicator group;
    if (!each.given.empty()) {
      const auto key = std::ranges::find(each.given, world.rank()) - each.given.begin();
      const int color = key < std::ssize(each.given) ? 0 : -1;
      group = co_await world.split(color, static_cast<int>(key));
    }
    if (each.is_task()) {
      nodes.push_back(bind_task(g, each, inputs, home_of(world), pool));
    } else {
      bind_collective(g, each, inputs, group, nodes);
    }
  }
  for (const std::size_t number : r.outputs) g.output(nodes[number]);
  g.set_in_flight(r.in_flight);
  co_return g;
}

/// With `pauses`, a server that stops serving may cancel the execution.
step execute_and_check(communicator world, plan p, const recipe& r, int seed, bool pauses) {
  const device where = home_of(world);
  const numbers input = random_input(static_cast<std::uint64_t>(seed));
  const recipe::outcome expected = r.evaluate(input);
  const std::uint64_t dice = mix(static_cast<std::uint64_t>(seed) + 7) % 12;
  const early_end ending(seed, dice < 2, dice == 0);
  if (dice == 2 && may_time_out(world)) {
    const pending<tensors> dropped = p.execute(tensor_from(input, where), eager);
    co_await pause(std::chrono::microseconds(seed % 200));
    co_return;
  }
  const auto [e, outputs] =
      co_await p.execute(tensor_from(input, where), ending.opts, ending.token());
  const std::string context = fmt::format("with seed {}: {}\n{}", seed, e.message(), to_string(p));
  if ((dice == 0 && e == errc::timed_out) || ((dice == 1 || pauses) && e == errc::cancelled)) {
    EXPECT_IN(context, outputs.empty());
    co_return;
  }
  EXPECT_IN(context, e.code() == expected.code);
  EXPECT_IN(context, numbers_in(outputs) == expected.outputs);
  const std::string culprit = fmt::format("(%{}", expected.first_result);
  EXPECT_IN(context, !e || e.message().find(culprit) != std::string_view::npos);
}

step play_random_graph(communicator world, int seed, asio::thread_pool& pool) {
  const recipe r(static_cast<std::uint64_t>(seed), world.size());
  const graph g = co_await build(world, r, pool);
  const plan p = co_await compile(world, g, r.driver);
  const bool pauses = seed % 5 == 0;
  if (world.rank() == r.driver) {
    std::vector<step> executions;
    executions.reserve(12);
    for (int i = 0; i < 12; ++i)
      executions.push_back(execute_and_check(world, p, r, 100 * seed + i, pauses));
    co_await together(std::move(executions));
  } else {
    for (int i = 0; pauses && i < 8; ++i) {
      const early_end ending(seed + i + 10 * world.rank(), true, i % 2 == 0);
      const auto [e] = co_await p.serve(ending.opts, ending.token());
      EXPECT_IN(e.message(), !e || e == errc::cancelled || e == errc::timed_out);
    }
    co_await p.serve();
  }
  co_await p.close();
}

SCENARIO(random_graphs_equal_their_serial_evaluation) {
  asio::thread_pool pool(1);
  for (int i = 0; i < 3; ++i) co_await play_random_graph(world, 10 * world.size() + i, pool);
  co_await expect_usable(world);
}

/// CONTRACT_SEED sets the first seed.
NAMED_SCENARIO(many_random_graphs) {
  const char* variable = std::getenv("CONTRACT_SEED");
  const int first = variable != nullptr ? std::stoi(variable) : 1000;
  asio::thread_pool pool(2);
  for (int size = 2; size <= world.size(); ++size) {
    const int color = world.rank() < size ? 0 : -1;
    const communicator group = co_await world.split(color, 0);
    for (int i = 0; group && i < (slowdown > 1 ? 10 : 60); ++i)
      co_await play_random_graph(group, first + 100 * size + i, pool);
  }
}

/// g++ 12 would destroy aggregates twice here.
HOST_SCENARIO(a_graph_may_be_built_among_co_awaits) {
  const auto same = [](const tensor& in) { return in; };
  graph g;
  const node x = g.input();
  std::vector<node> parts;
  for (int rank = 0; rank < world.size(); ++rank) {
    const node part =
        g.task({rank, "a name that is too long to be inline", co_await asio::this_coro::executor},
               same, x);
    parts.push_back(part);
  }
  g.output(g.all_reduce(parts, {.op = reduce_op::sum}, co_await world.split(0, 0)));
  const plan p = co_await compile(world, g, 0);
  const numbers ones(3, 1);
  if (world.rank() == 0) {
    const tensors sums = co_await p.execute(tensor_from(ones, device::host()));
    EXPECT(numbers_in(sums).back() == numbers(3, world.size()));
  } else {
    co_await p.serve();
  }
  co_await p.close();
}

GPU_SCENARIO(graphs_follow_their_streams) {
  const device gpu = gpu_of(world);
  test_stream own(gpu);
  test_stream callers(gpu);
  const auto copy_later = [](test_stream& stream, const tensor& from) {
    // In the stream's order, so that it is not freed before the copy.
    tensor to(from.dtype(), from.shape(), from.device(), stream);
    stream.stall(5ms);
    stream.copy(to, from);
    return to;
  };
  tensors kept;
  const auto relay = [&](const tensor& in) { return copy_later(own, kept.emplace_back(in)); };
  graph g;
  node last = g.input();
  std::vector<node> parts;
  parts.reserve(static_cast<std::size_t>(world.size()));
  for (int rank = world.size(); rank-- > 0;) parts.push_back(last = g.task(rank, relay, last));
  g.output(g.all_reduce(parts));
  const plan p = co_await compile(world, g, 0, {.stream = own});
  if (world.rank() != 0) co_await p.serve();
  for (int value = 1; world.rank() == 0 && value <= 2; ++value) {
    const tensor source = filled(value, gpu);
    const tensors sums = co_await p.execute(copy_later(callers, source), {.stream = callers});
    for (const tensor& sum : sums) EXPECT(value_of(sum, own) == value * world.size());
  }
  co_await p.close();
}

}  // namespace
}  // namespace convene::test
