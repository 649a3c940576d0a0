#pragma once

// The kernels of overlap.cpp. The functions that launch them return without waiting.

#include <cuda_runtime_api.h>

#include <cstddef>

namespace overlap {

/// Small whole numbers, so that their sums are exact in any order.
__host__ __device__ inline float gradient_at(int rank, int bucket, std::size_t index) {
  return static_cast<float>((rank + 1) * (bucket + 1) + static_cast<int>(index % 13));
}

/// Loads the kernels now, which CUDA would otherwise do at their first launch.
cudaError_t load_kernels();

/// `gradient[i] = gradient_at(rank, bucket, i)`
cudaError_t compute_gradient(float* gradient, std::size_t count, int rank, int bucket,
                             cudaStream_t stream);

/// `weights[i] -= gradient[i]`
cudaError_t apply_gradient(float* weights, const float* gradient, std::size_t count,
                           cudaStream_t stream);

}  // namespace overlap
