// Overlaps compute with communication on a GPU. While one bucket of a gradient is all-reduced, a
// kernel computes the next, and another applies the one before. The host only queues the work.
// Run it with a GPU for each rank: convene-run -n 2 ./overlap

#include <cstdio>
#include <memory>
#include <stdexcept>
#include <vector>

#include <convene/convene.hpp>

#include "overlap_kernel.hpp"

namespace {

constexpr int buckets = 8;
constexpr std::size_t bucket_size = 1 << 18;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

std::shared_ptr<CUstream_st> make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, [](cudaStream_t ending) {
            cudaStreamSynchronize(ending);
            cudaStreamDestroy(ending);
          }};
}

float* floats(const convene::tensor& t) { return static_cast<float*>(t.data()); }

/// Returns the weights after one step from zero.
asio::awaitable<std::vector<float>> step(convene::communicator world, convene::device gpu) {
  // A tensor is freed in its stream's order, so the streams come first.
  const auto compute = make_stream();
  const auto update = make_stream();
  const convene::shape extents(bucket_size);
  const convene::tensor weights(convene::dtype::float32, extents, gpu, update.get());
  std::vector<convene::tensor> gradients;
  gradients.reserve(buckets);
  while (gradients.size() < buckets) {
    gradients.emplace_back(convene::dtype::float32, extents, gpu, compute.get());
  }

  std::vector<convene::pending<>> sums;
  for (int bucket = 0; const convene::tensor& gradient : gradients) {
    check(overlap::compute_gradient(floats(gradient), bucket_size, world.rank(), bucket++,
                                    compute.get()));
    // It follows the kernel that was just queued, and does not hold up the next.
    sums.push_back(world.all_reduce(gradient, gradient, {.stream = compute.get()}, convene::eager));
    // This waits for the launch only. It is `update` that waits for the sum.
    co_await sums.back().enqueued(update.get());
    check(overlap::apply_gradient(floats(weights), floats(gradient), bucket_size, update.get()));
  }
  // `update` goes on even after a failed all-reduce, so trust nothing before this.
  co_await convene::wait_all(sums);

  // No peer needs this rank's loop any more, so it may block.
  std::vector<float> result(bucket_size);
  check(cudaMemcpyAsync(result.data(), weights.data(), weights.size_bytes(), cudaMemcpyDeviceToHost,
                        update.get()));
  check(cudaStreamSynchronize(update.get()));
  co_return result;
}

bool is_right(const std::vector<float>& weights, int ranks) {
  for (std::size_t i = 0; i < weights.size(); ++i) {
    float expected = 0;
    for (int bucket = 0; bucket < buckets; ++bucket) {
      for (int rank = 0; rank < ranks; ++rank) expected -= overlap::gradient_at(rank, bucket, i);
    }
    if (weights[i] != expected) return false;
  }
  return true;
}

asio::awaitable<bool> rank_main(convene::config settings) {
  const auto world = co_await convene::connect(co_await asio::this_coro::executor, settings);
  const auto weights = co_await step(world, convene::device::cuda(*settings.cuda_device));
  co_await world.close();
  const bool right = is_right(weights, world.size());
  std::printf("rank %d of %d: the weights are %s after %d buckets\n", world.rank(), world.size(),
              right ? "right" : "WRONG", buckets);
  co_return right;
}

}  // namespace

int main() try {
  auto settings = convene::config::from_environment();
  int devices = 0;
  check(cudaGetDeviceCount(&devices));
  settings.cuda_device = settings.rank % devices;
  check(cudaSetDevice(*settings.cuda_device));
  // Loading a kernel waits for those that are running, which may be waiting for a peer.
  check(overlap::load_kernels());

  asio::io_context io;
  auto right = asio::co_spawn(io, rank_main(settings), asio::use_future);
  io.run();
  return right.get() ? 0 : 1;
} catch (const std::exception& e) {
  std::fprintf(stderr, "%s\n", e.what());
  return 1;
}
