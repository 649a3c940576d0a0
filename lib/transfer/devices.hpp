#pragma once

// Checking, ordering and allocating the tensors of a composed operation, which may be on a GPU.

#include <memory>
#include <optional>
#include <span>

#include "transfer/composed.hpp"

namespace convene::transfer {

/// The most pieces in one launch, each an NCCL call. With its queues full, NCCL ignores an abort.
inline constexpr std::size_t max_nccl_calls = 64;

/// The result of `prepare_tensors`: an error if the tensors cannot be used, or else the event that
/// work on them must wait for. It is empty for host tensors.
struct readiness {
  error failure;
  std::shared_ptr<CUevent_st> recorded;   ///< Recorded by the library on `options::stream`.
  cuda_event after = nullptr;             ///< The user's `options::after`.
  std::optional<cuda_stream> gpu_stream;  ///< For a user's backend, which does its own ordering.

  /// Fails `op` if the tensors may not be used.
  void require(const composed_op& op) const {
    if (failure) fail(op, failure);
  }
};

/// A bundle that is kept until it is read: a stored object, or a channel's value for this rank.
struct ready_bundle {
  bundle value;
  readiness ready;
};

struct tensor_use {
  bool reduced = false;         ///< The tensors are the inputs of a reduction.
  bool just_allocated = false;  ///< Memory was allocated on the stream, so always record an event.
};

// These check tensors that are all on one kind of device, and record their event. They may call
// CUDA, so use them on the initiating thread or in an upcall, never under the lock.
readiness prepare_tensors(const comm::engine& engine, std::span<const const_strided_view> tensors,
                          const options& opts, tensor_use use = {});
/// Prepares the entries from `first` on.
readiness prepare_tensors(const comm::engine& engine, const detail::buffer_list& buffers,
                          const options& opts, tensor_use use = {}, std::size_t first = 0);
readiness prepare_tensors(const comm::engine& engine, const bundle& value, const options& opts);

/// Prepares the targets of `terms`, if it has any.
readiness prepare_tensors(const comm::engine& engine, const intake& terms, const options& opts);

/// Makes `opts.stream` wait for the event of `ready`, on this rank's GPU. Throws `exception`.
void order_after(const comm::engine& engine, const readiness& ready, const options& opts);

/// A host tensor is left uninitialised. A GPU tensor is zeroed, on `opts.stream`. May throw.
tensor allocate(const comm::engine& engine, dtype type, const shape& extents, bool on_gpu,
                const options& opts);

/// Starts a sub-operation that moves data after `ready`. NCCL uses `pieces`, if any, as buffers.
comm::sub_op& start_moving(composed_op& op, detail::op_args args, const readiness& ready,
                           std::vector<comm::piece> pieces = {}, comm::sub_op_options extra = {});

}  // namespace convene::transfer
