#pragma once

#include <memory>
#include <optional>
#include <span>

#include "transfer/composed.hpp"

namespace convene::transfer {

/// The most NCCL calls in one launch. With its queues full, NCCL would not notice an abort.
inline constexpr std::size_t max_nccl_calls = 64;

/// Whether some tensors may be used, and if they are on a GPU, after what.
struct readiness {
  error failure;
  std::shared_ptr<CUevent_st> recorded;
  cuda_event after = nullptr;             ///< The user's.
  std::optional<cuda_stream> gpu_stream;  ///< For a user's backend, which does its own ordering.

  /// Fails `op` if the tensors may not be used.
  void require(const composed_op& op) const {
    if (failure) fail(op, failure);
  }
};

struct tensor_use {
  bool reduced = false;
  bool just_allocated = false;
};

// These may call CUDA, and so are for the initiating thread or an upcall. The tensors are
// all on one kind of device.
readiness prepare_tensors(const comm::engine& engine, std::span<const const_tensor_view> tensors,
                          const options& opts, tensor_use use = {});
readiness prepare_tensors(const comm::engine& engine, std::span<const tensor> tensors,
                          const options& opts, tensor_use use = {});

/// Prepares the targets of `terms`, if it has any.
readiness prepare_tensors(const comm::engine& engine, const intake& terms, const options& opts);

/// Makes `opts.stream` wait for tensors on this rank's GPU. Throws `exception`.
void order_after(const comm::engine& engine, const readiness& ready, const options& opts);

/// On the host it is not zeroed; on this rank's GPU it is, in the order of `opts.stream`. Throws.
tensor allocate(const comm::engine& engine, dtype type, const shape& extents, bool on_gpu,
                const options& opts);

/// Starts a sub-operation that moves data. `pieces`, if any, stand for its buffers in NCCL.
comm::sub_op& start_moving(composed_op& op, detail::op_args args, const readiness& ready,
                           std::vector<comm::piece> pieces = {}, comm::sub_op_options extra = {});

}  // namespace convene::transfer
