#include "overlap_kernel.hpp"

namespace overlap {
namespace {

constexpr unsigned block_size = 256;

/// One thread for each element.
cudaLaunchConfig_t grid_for(std::size_t count, cudaStream_t stream) {
  cudaLaunchConfig_t grid{};
  grid.gridDim = dim3(static_cast<unsigned>((count + block_size - 1) / block_size));
  grid.blockDim = dim3(block_size);
  grid.stream = stream;
  return grid;
}

__global__ void compute(float* gradient, std::size_t count, int rank, int bucket) {
  const std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) gradient[i] = gradient_at(rank, bucket, i);
}

__global__ void apply(float* weights, const float* gradient, std::size_t count) {
  const std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) weights[i] -= gradient[i];
}

}  // namespace

cudaError_t load_kernels() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, compute);
  return status != cudaSuccess ? status : cudaFuncGetAttributes(&attributes, apply);
}

cudaError_t compute_gradient(float* gradient, std::size_t count, int rank, int bucket,
                             cudaStream_t stream) {
  const cudaLaunchConfig_t grid = grid_for(count, stream);
  return cudaLaunchKernelEx(&grid, compute, gradient, count, rank, bucket);
}

cudaError_t apply_gradient(float* weights, const float* gradient, std::size_t count,
                           cudaStream_t stream) {
  const cudaLaunchConfig_t grid = grid_for(count, stream);
  return cudaLaunchKernelEx(&grid, apply, weights, gradient, count);
}

}  // namespace overlap
