// The kernels of the GPU examples for the stand-in: host functions, in the stream's order.

#include <deque>
#include <functional>
#include <utility>

#include "../../examples/gpu_kernels.hpp"
#include "stand_in/control.hpp"

namespace {

cudaError_t launch(cudaStream_t stream, std::function<void()> kernel) {
  // They are never freed, since a graph may replay them.
  static auto& kernels = *new std::deque<std::function<void()>>;
  const auto run = [](void* kept) { (*static_cast<std::function<void()>*>(kept))(); };
  return cudaLaunchHostFunc(stream, run, &kernels.emplace_back(std::move(kernel)));
}

/// Called when the kernel runs, so that the stand-in sees memory that was freed too soon.
float* on_host(const float* device_pointer, std::size_t count) {
  return static_cast<float*>(stand_in_memory(device_pointer, count * sizeof(float)));
}

}  // namespace

cudaError_t load_kernels() { return cudaSuccess; }

cudaError_t overlap::compute_gradient(float* gradient, std::size_t count, int rank, int bucket,
                                      cudaStream_t stream) {
  return launch(stream, [=] {
    float* out = on_host(gradient, count);
    for (std::size_t i = 0; i < count; ++i) out[i] = gradient_at(rank, bucket, i);
  });
}

cudaError_t overlap::apply_gradient(float* weights, const float* gradient, std::size_t count,
                                    cudaStream_t stream) {
  return launch(stream, [=] {
    float* out = on_host(weights, count);
    const float* in = on_host(gradient, count);
    for (std::size_t i = 0; i < count; ++i) out[i] -= in[i];
  });
}

cudaError_t decode::project(float* sums, const float* hidden, int layer, int rank, int ranks,
                            cudaStream_t stream) {
  return launch(stream, [=] {
    float* out = on_host(sums, width);
    const float* in = on_host(hidden, width);
    for (std::size_t row = 0; row < width; ++row) out[row] = row_sum(in, layer, row, rank, ranks);
  });
}

cudaError_t decode::activate(float* hidden, const float* sums, cudaStream_t stream) {
  return launch(stream, [=] {
    float* out = on_host(hidden, width);
    const float* in = on_host(sums, width);
    for (std::size_t row = 0; row < width; ++row) out[row] = activation(in[row], row);
  });
}
