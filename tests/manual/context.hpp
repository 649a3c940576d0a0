#pragma once

// What the manual's fragments take for granted. It is only ever checked, never linked.

#include <syslog.h>

#include <atomic>
#include <cstdio>
#include <iostream>
#include <queue>

#include <asio.hpp>
#include <asio/experimental/awaitable_operators.hpp>

#include <convene/convene.hpp>

using namespace std::chrono_literals;
using namespace asio::experimental::awaitable_operators;

extern asio::any_io_executor executor;
extern convene::config settings;
extern convene::communicator world, lane, trainers, push;
extern convene::tensor a, b, grad, sum, embed, head, gradient, input, weights;
extern convene::cuda_stream stream;
extern void* pointer;
extern std::size_t n, room;
extern std::uint64_t key;
extern int party, gpus_per_host;

void use(const auto&... /*values*/) {}
void log(std::string_view text);
asio::awaitable<void> serve(convene::communicator group);

// Each page's own names.

namespace operations_md {
extern std::vector<convene::pending<>> many;
void compute();
}  // namespace operations_md

namespace servers_md {
asio::awaitable<std::vector<float>> compute(std::uint64_t request);
}

namespace members_md {
extern convene::bundle state;
}

namespace transfers_md {
extern convene::bundle weights, spare, value;
extern std::vector<convene::bundle> cache;
convene::tensor from_pool(const convene::manifest::entry& entry);
}  // namespace transfers_md

namespace views_md {
extern convene::tensor x, pool, local;
extern std::vector<std::int64_t> block_ids;
}  // namespace views_md

namespace graphs_md {
extern convene::graph g;
extern convene::node x;
extern convene::plan p;
extern std::vector<convene::tensor> batches;
convene::tensor left(convene::tensor in);
convene::tensor right(convene::tensor in);
convene::tensor decode(convene::tensor in);
}  // namespace graphs_md

namespace gpu_md {
extern convene::cuda_stream compute, update;
extern float *weights, *grad_data;
extern convene::device_queue queue;
void call_other_library(convene::cuda_stream on);
void backward(float* gradient);
void apply(float* weights, const float* gradient);
}  // namespace gpu_md

namespace turns_md {
extern convene::device_queue queue;
extern convene::turn turn;
extern convene::tensor hidden;
extern std::uint64_t batch_size;
extern int layers, cudaStreamCaptureModeThreadLocal;  // NOLINT(*-identifier-naming): CUDA's names
extern void* graph;
extern convene::cuda_graph_exec executable;
void launch_layer(int layer, convene::cuda_stream on);
// NOLINTBEGIN(*-identifier-naming)
void cudaStreamBeginCapture(convene::cuda_stream on, int mode);
void cudaStreamEndCapture(convene::cuda_stream on, void** made);
void cudaGraphInstantiate(convene::cuda_graph_exec* made, void* from, int flags);
// NOLINTEND(*-identifier-naming)
}  // namespace turns_md

namespace sync_md {
struct job {};
extern std::queue<job> jobs;
job pop(std::queue<job>& queue);
}  // namespace sync_md
