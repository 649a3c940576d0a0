// The kernels of examples/overlap.cpp for the stand-in: host functions, in the stream's order.

#include "../../examples/overlap_kernel.hpp"

#include <memory>
#include <utility>

#include "stand_in/control.hpp"

namespace overlap {
namespace {

template <class Kernel>
cudaError_t launch(cudaStream_t stream, Kernel kernel) {
  const auto run = [](void* owned) { (*std::unique_ptr<Kernel>(static_cast<Kernel*>(owned)))(); };
  auto* queued = new Kernel(std::move(kernel));
  const cudaError_t status = cudaLaunchHostFunc(stream, run, queued);
  if (status != cudaSuccess) delete queued;
  return status;
}

/// Called when the kernel runs, so that the stand-in sees memory that was freed too soon.
float* on_host(const float* device_pointer, std::size_t count) {
  return static_cast<float*>(stand_in_memory(device_pointer, count * sizeof(float)));
}

}  // namespace

cudaError_t load_kernels() { return cudaSuccess; }

cudaError_t compute_gradient(float* gradient, std::size_t count, int rank, int bucket,
                             cudaStream_t stream) {
  return launch(stream, [=] {
    float* out = on_host(gradient, count);
    for (std::size_t i = 0; i < count; ++i) out[i] = gradient_at(rank, bucket, i);
  });
}

cudaError_t apply_gradient(float* weights, const float* gradient, std::size_t count,
                           cudaStream_t stream) {
  return launch(stream, [=] {
    float* out = on_host(weights, count);
    const float* in = on_host(gradient, count);
    for (std::size_t i = 0; i < count; ++i) out[i] -= in[i];
  });
}

}  // namespace overlap
