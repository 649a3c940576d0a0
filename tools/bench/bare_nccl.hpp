#pragma once

// NCCL and CUDA as a program that may block would use them.

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <stdexcept>
#include <utility>

#include <fmt/format.h>

#include <convene/tensor.hpp>

namespace convene::bench {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(fmt::format("CUDA: {}", cudaGetErrorString(status)));
}

inline void check(ncclResult_t status) {
  if (status == ncclSuccess) return;
  throw std::runtime_error(fmt::format("NCCL: {}", ncclGetErrorString(status)));
}

/// A blocking communicator. Its operations return once they are on their stream.
class bare_nccl {
 public:
  bare_nccl(const ncclUniqueId& id, int rank, int size) {
    settle(ncclCommInitRank(&comm_, size, id, rank));
  }
  bare_nccl(const bare_nccl&) = delete;
  bare_nccl& operator=(const bare_nccl&) = delete;
  ~bare_nccl() {
    if (comm_ != nullptr) ncclCommAbort(comm_);
  }

  void all_reduce(const tensor& in, const tensor& out, cudaStream_t stream) {
    settle(ncclAllReduce(in.data(), out.data(), in.size(), ncclFloat32, ncclSum, comm_, stream));
  }

  void send_to_self(const tensor& in, const tensor& out, int rank, cudaStream_t stream) {
    check(ncclGroupStart());
    settle(ncclSend(in.data(), in.size(), ncclFloat32, rank, comm_, stream));
    settle(ncclRecv(out.data(), out.size(), ncclFloat32, rank, comm_, stream));
    settle(ncclGroupEnd());
  }

  void close() {
    const ncclResult_t status = ncclCommDestroy(std::exchange(comm_, nullptr));
    if (status != ncclInProgress) check(status);
  }

 private:
  /// NCCL_COMM_BLOCKING=0 makes even this communicator non-blocking.
  void settle(ncclResult_t status) {
    while (status == ncclInProgress) check(ncclCommGetAsyncError(comm_, &status));
    check(status);
  }

  ncclComm_t comm_ = nullptr;
};

}  // namespace convene::bench
