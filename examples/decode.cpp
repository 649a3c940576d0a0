// A tensor-parallel decoder. Each rank has some columns of every layer's matrix, so each layer ends
// in an all-reduce. The whole step is captured once as a CUDA graph, and replayed for each token.
// Run it with a GPU for each rank: convene-run -n 2 ./decode

#include <algorithm>
#include <cstdio>

#include "gpu_support.hpp"

namespace {

using namespace std::chrono_literals;

constexpr int layers = 8;
constexpr std::size_t tokens = 16;

/// One step, as CUDA and as convene know it.
struct captured_step {
  std::shared_ptr<CUgraphExec_st> graph;
  convene::recording calls;
};

captured_step capture(convene::turn& turn, const convene::communicator& world,
                      const convene::tensor& hidden, const convene::tensor& sums) {
  cudaStream_t stream = turn.stream();
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  const convene::recording calls = turn.record([&] {
    for (int layer = 0; layer < layers; ++layer) {
      check(
          decode::project(floats(sums), floats(hidden), layer, world.rank(), world.size(), stream));
      turn.all_reduce(sums, sums);
      check(decode::activate(floats(hidden), floats(sums), stream));
    }
  });
  cudaGraph_t graph = nullptr;
  check(cudaStreamEndCapture(stream, &graph));
  const std::shared_ptr<CUgraph_st> owned(graph, cudaGraphDestroy);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph, 0));
  return {.graph = {executable, cudaGraphExecDestroy}, .calls = calls};
}

int pick_token(const std::vector<float>& hidden) {
  return static_cast<int>(std::ranges::max_element(hidden) - hidden.begin());
}

asio::awaitable<std::vector<int>> generate(convene::communicator world, convene::device gpu) {
  const convene::device_queue queue =
      co_await convene::open_queue(world, {.max_bytes = decode::width * sizeof(float)});
  // These are destroyed in reverse: the graph before its buffers, and those before their stream.
  const auto stream = make_stream();
  const convene::shape extents(decode::width);
  const convene::tensor hidden(convene::dtype::float32, extents, gpu, stream.get());
  const convene::tensor sums(convene::dtype::float32, extents, gpu, stream.get());
  captured_step step;

  std::vector<int> text;
  while (text.size() < tokens) {
    // The key makes sure that the ranks are at the same token before anything is launched.
    convene::turn turn =
        co_await queue.take_turn({.timeout = 20s, .stream = stream.get(), .key = text.size()});
    if (!step.graph) step = capture(turn, world, hidden, sums);
    turn.launch(step.graph.get(), step.calls);
    // The loop is free to serve requests meanwhile. `hidden` is good only if this succeeds.
    co_await turn.finish();
    text.push_back(pick_token(download(hidden, stream.get())));
  }
  co_return text;
}

/// The same on the CPU, with whole matrices.
std::vector<int> generate_alone() {
  std::vector<float> hidden(decode::width);
  std::vector<int> text;
  while (text.size() < tokens) {
    for (int layer = 0; layer < layers; ++layer) {
      const std::vector<float> before = hidden;
      for (std::size_t row = 0; row < decode::width; ++row)
        hidden[row] = decode::activation(decode::row_sum(before.data(), layer, row, 0, 1), row);
    }
    text.push_back(pick_token(hidden));
  }
  return text;
}

asio::awaitable<bool> rank_main(convene::config settings) {
  const auto world = co_await convene::connect(co_await asio::this_coro::executor, settings);
  const std::vector<int> text =
      co_await generate(world, convene::device::cuda(*settings.cuda_device));
  co_await world.close();
  const bool right = text == generate_alone();
  std::printf("rank %d of %d: the tokens are %s:", world.rank(), world.size(),
              right ? "right" : "WRONG");
  for (const int token : text) std::printf(" %d", token);
  std::printf("\n");
  co_return right;
}

}  // namespace

int main() { return run_on_gpu(rank_main); }
