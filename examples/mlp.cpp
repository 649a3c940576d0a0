// A multilayer perceptron as a compiled graph. It is a pipeline of two stages, and two ranks share
// the weights of each. Rank 0 feeds it micro-batches, and checks the results against its own.
//
//   convene-run -n 4 mlp
//   convene-run -n 4 mlp --graphviz | dot -Tsvg > mlp.svg

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <string>

#include <convene/convene.hpp>

namespace {

using convene::node;
using convene::tensor;

constexpr int driver = 0;
constexpr std::size_t width = 16;
constexpr std::size_t hidden = 64;

/// A block of an endless matrix of arbitrary numbers, which is the same on every rank.
tensor block(int seed, std::size_t rows, std::size_t columns, std::size_t top = 0,
             std::size_t left = 0) {
  tensor m(convene::dtype::float32, {rows, columns});
  const auto elements = m.as<float>();
  for (std::size_t i = 0; i < elements.size(); ++i) {
    const std::size_t place = (top + i / columns) * hidden + left + i % columns;
    elements[i] = static_cast<float>(std::sin(static_cast<double>(place * place) + seed) / 2);
  }
  return m;
}

tensor multiply(const tensor& x, const tensor& weights) {
  const std::size_t inner = weights.shape()[0];
  const std::size_t columns = weights.shape()[1];
  if (x.shape()[1] != inner) {
    throw std::invalid_argument("cannot multiply " + to_string(x.shape()) + " by " +
                                to_string(weights.shape()));
  }
  tensor y(convene::dtype::float32, {x.shape()[0], columns});
  const auto a = x.as<float>();
  const auto b = weights.as<float>();
  const auto c = y.as<float>();
  for (std::size_t i = 0; i < c.size(); ++i) {
    for (std::size_t k = 0; k < inner; ++k)
      c[i] += a[i / columns * inner + k] * b[k * columns + i % columns];
  }
  return y;
}

/// One of `parts` shares of a stage: some columns of its first layer, and those rows of its second.
/// The shares' results add up to that of the whole.
auto share_of(int stage, std::size_t part, std::size_t parts) {
  const std::size_t count = hidden / parts;
  return [first = block(2 * stage, width, count, 0, part * count),
          second = block(2 * stage + 1, count, width, part * count, 0)](const tensor& x) {
    const tensor activations = multiply(x, first);
    for (float& a : activations.as<float>()) a = std::max(a, 0.0F);
    return multiply(activations, second);
  };
}

/// Every rank builds the whole graph, and runs only its own tasks.
convene::graph make_graph(const asio::any_io_executor& pool) {
  convene::graph g;
  const node x = g.input();
  const node a = g.task({0, "mlp1a", pool}, share_of(1, 0, 2), x);
  const node b = g.task({1, "mlp1b", pool}, share_of(1, 1, 2), x);
  const std::vector<node> y = g.all_reduce({a, b});
  const node c = g.task({2, "mlp2a", pool}, share_of(2, 0, 2), y[0]);
  const node d = g.task({3, "mlp2b", pool}, share_of(2, 1, 2), y[1]);
  // The driver needs the last sum only once, so each rank makes and sends half of its rows.
  g.output(g.reduce_scatter({c, d}));
  g.set_in_flight(4);
  return g;
}

float difference_from_one_process(const tensor& x, const std::vector<tensor>& pieces) {
  const tensor whole = share_of(2, 0, 1)(share_of(1, 0, 1)(x));
  std::vector<float> joined;
  for (const tensor& piece : pieces)
    std::ranges::copy(piece.as<float>(), std::back_inserter(joined));
  float largest = 0;
  for (std::size_t i = 0; const float expected : whole.as<float>())
    largest = std::max(largest, std::abs(joined.at(i++) - expected));
  return largest;
}

asio::awaitable<void> drive(convene::plan plan) {
  std::vector<tensor> batches;
  for (const std::size_t rows : {8U, 2U, 32U, 4U, 16U, 6U})
    batches.push_back(block(0, rows, width, rows));
  batches[3] = block(0, 4, width - 1);  // A bad one, among those in flight.

  std::vector<convene::pending<std::vector<tensor>>> executions;
  executions.reserve(batches.size());
  for (const tensor& x : batches) executions.push_back(plan.execute(x, convene::eager));

  float largest = 0;
  for (std::size_t i = 0; i < batches.size(); ++i) {
    const auto [e, pieces] = co_await executions[i].wait(asio::as_tuple);
    if (e) {
      std::printf("batch %zu failed: %s\n", i, std::string(e.message()).c_str());
      continue;
    }
    std::printf("batch %zu: %zu + %zu rows\n", i, pieces[0].shape()[0], pieces[1].shape()[0]);
    largest = std::max(largest, difference_from_one_process(batches[i], pieces));
  }
  std::printf("the largest difference from one process is %.1e\n", largest);
}

asio::awaitable<void> rank_main(asio::any_io_executor pool, bool only_draw) {
  const auto executor = co_await asio::this_coro::executor;
  const auto world = co_await convene::connect(executor, convene::config::from_environment());
  if (world.size() != 4) throw std::invalid_argument("this example needs four ranks");
  const convene::graph g = make_graph(pool);
  const convene::plan plan = co_await convene::compile(world, g, driver);
  if (world.rank() == driver) {
    std::printf("%s", (only_draw ? to_graphviz(plan) : to_string(plan)).c_str());
    if (!only_draw) co_await drive(plan);
    co_await plan.close();
  } else {
    co_await plan.serve();
  }
  co_await world.close();
}

}  // namespace

int main(int argc, char** argv) try {
  const bool only_draw = argc == 2 && argv[1] == std::string_view("--graphviz");
  if (argc > 1 && !only_draw) throw std::invalid_argument("usage: mlp [--graphviz]");
  asio::io_context io;
  asio::thread_pool pool(1);  // So that the loop moves tensors while a task computes.
  auto done = asio::co_spawn(io, rank_main(pool.get_executor(), only_draw), asio::use_future);
  io.run();
  done.get();
} catch (const std::exception& e) {
  std::fprintf(stderr, "%s\n", e.what());
  return 1;
}
