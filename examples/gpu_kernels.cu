#include <initializer_list>

#include "gpu_kernels.hpp"

namespace {

constexpr unsigned block_size = 256;

/// Launches one thread for each of `count` elements.
template <class... Parameters, class... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), std::size_t count, cudaStream_t stream,
                   Arguments... arguments) {
  cudaLaunchConfig_t grid{};
  grid.gridDim = dim3(static_cast<unsigned>((count + block_size - 1) / block_size));
  grid.blockDim = dim3(block_size);
  grid.stream = stream;
  return cudaLaunchKernelEx(&grid, kernel, arguments...);
}

__device__ std::size_t own_index() { return std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; }

__global__ void compute(float* gradient, std::size_t count, int rank, int bucket) {
  const std::size_t i = own_index();
  if (i < count) gradient[i] = overlap::gradient_at(rank, bucket, i);
}

__global__ void apply(float* weights, const float* gradient, std::size_t count) {
  const std::size_t i = own_index();
  if (i < count) weights[i] -= gradient[i];
}

__global__ void multiply(float* sums, const float* hidden, int layer, int rank, int ranks) {
  const std::size_t row = own_index();
  if (row < decode::width) sums[row] = decode::row_sum(hidden, layer, row, rank, ranks);
}

__global__ void squash(float* hidden, const float* sums) {
  const std::size_t row = own_index();
  if (row < decode::width) hidden[row] = decode::activation(sums[row], row);
}

template <class Kernel>
cudaError_t load(Kernel kernel) {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, kernel);
}

}  // namespace

cudaError_t load_kernels() {
  for (const cudaError_t status : {load(compute), load(apply), load(multiply), load(squash)}) {
    if (status != cudaSuccess) return status;
  }
  return cudaSuccess;
}

cudaError_t overlap::compute_gradient(float* gradient, std::size_t count, int rank, int bucket,
                                      cudaStream_t stream) {
  return launch(compute, count, stream, gradient, count, rank, bucket);
}

cudaError_t overlap::apply_gradient(float* weights, const float* gradient, std::size_t count,
                                    cudaStream_t stream) {
  return launch(apply, count, stream, weights, gradient, count);
}

cudaError_t decode::project(float* sums, const float* hidden, int layer, int rank, int ranks,
                            cudaStream_t stream) {
  return launch(multiply, width, stream, sums, hidden, layer, rank, ranks);
}

cudaError_t decode::activate(float* hidden, const float* sums, cudaStream_t stream) {
  return launch(squash, width, stream, hidden, sums);
}
