// Overlaps compute with communication on a GPU. While one bucket of a gradient is all-reduced, a
// kernel computes the next, and another applies the one before. The host only queues the work.
// Run it with a GPU for each rank: convene-run -n 2 ./overlap

#include <cstdio>

#include "gpu_support.hpp"

namespace {

constexpr int buckets = 8;
constexpr std::size_t bucket_size = 1 << 18;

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
  co_return download(weights, update.get());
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

int main() { return run_on_gpu(rank_main); }
