#pragma once

// The plain CUDA that the GPU examples share.

#include <cuda_runtime_api.h>

#include <cstdio>
#include <memory>
#include <stdexcept>
#include <vector>

#include <convene/convene.hpp>

#include "gpu_kernels.hpp"

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

inline std::shared_ptr<CUstream_st> make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, [](cudaStream_t ending) {
            cudaStreamSynchronize(ending);
            cudaStreamDestroy(ending);
          }};
}

inline float* floats(const convene::tensor& t) { return static_cast<float*>(t.data()); }

/// It blocks, so call it only when no peer is waiting for this rank's loop.
inline std::vector<float> download(const convene::tensor& t, cudaStream_t stream) {
  std::vector<float> values(t.size());
  check(cudaMemcpyAsync(values.data(), t.data(), t.size_bytes(), cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  return values;
}

/// Runs `rank_main(settings)` on this rank's GPU, and returns the program's exit status.
inline int run_on_gpu(asio::awaitable<bool> (*rank_main)(convene::config)) try {
  auto settings = convene::config::from_environment();
  int devices = 0;
  check(cudaGetDeviceCount(&devices));
  settings.cuda_device = settings.rank % devices;
  check(cudaSetDevice(*settings.cuda_device));
  // Loading a kernel waits for those that are running, which may be waiting for a peer.
  check(load_kernels());

  asio::io_context io;
  auto right = asio::co_spawn(io, rank_main(settings), asio::use_future);
  io.run();
  return right.get() ? 0 : 1;
} catch (const std::exception& e) {
  std::fprintf(stderr, "%s\n", e.what());
  return 1;
}
