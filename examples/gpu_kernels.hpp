#pragma once

// The kernels of the GPU examples. The functions that launch them return without waiting.

#include <cuda_runtime_api.h>

#include <cstddef>

/// Loads the kernels now, which CUDA would otherwise do at their first launch.
cudaError_t load_kernels();

namespace overlap {

/// Small whole numbers, so that their sums are exact in any order.
__host__ __device__ inline float gradient_at(int rank, int bucket, std::size_t index) {
  return static_cast<float>((rank + 1) * (bucket + 1) + static_cast<int>(index % 13));
}

/// `gradient[i] = gradient_at(rank, bucket, i)`
cudaError_t compute_gradient(float* gradient, std::size_t count, int rank, int bucket,
                             cudaStream_t stream);

/// `weights[i] -= gradient[i]`
cudaError_t apply_gradient(float* weights, const float* gradient, std::size_t count,
                           cudaStream_t stream);

}  // namespace overlap

// The model's numbers are small and whole too.
namespace decode {

constexpr std::size_t width = 256;

/// This rank's share of one row of a layer's matrix, times `hidden`.
__host__ __device__ inline float row_sum(const float* hidden, int layer, std::size_t row, int rank,
                                         int ranks) {
  float sum = 0;
  for (auto column = static_cast<std::size_t>(rank); column < width;
       column += static_cast<std::size_t>(ranks)) {
    const std::size_t weight = (row * column + row / 3 + static_cast<std::size_t>(layer)) % 7;
    sum += static_cast<float>(weight) * hidden[column];
  }
  return sum;
}

__host__ __device__ inline float activation(float sum, std::size_t row) {
  return static_cast<float>((static_cast<std::size_t>(sum) + row * row) % 1009);
}

/// `sums[row] = row_sum(hidden, layer, row, rank, ranks)`
cudaError_t project(float* sums, const float* hidden, int layer, int rank, int ranks,
                    cudaStream_t stream);

/// `hidden[row] = activation(sums[row], row)`
cudaError_t activate(float* hidden, const float* sums, cudaStream_t stream);

}  // namespace decode
