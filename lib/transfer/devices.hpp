#pragma once

#include <memory>
#include <optional>
#include <span>

#include "transfer/script.hpp"

namespace convene::transfer {

/// The most that one launch may make. With its queues full, NCCL would not notice an abort.
inline constexpr std::size_t max_nccl_calls = 64;

/// Whether some tensors may be used, and if they are on a GPU, after what.
struct clearance {
  error refusal;
  std::shared_ptr<CUevent_st> recorded;
  cuda_event after = nullptr;         ///< The user's.
  std::optional<cuda_stream> stream;  ///< For a user's backend, which does its own ordering.

  /// Fails the errand if they may not.
  void require(const errand& e) const {
    if (refusal) refuse(e, refusal);
  }
};

struct tensor_use {
  bool reduced = false;
  bool just_allocated = false;
};

// These may call CUDA, and so are for the initiating thread or `errand::outside`. The tensors are
// all on one kind of device.
clearance clear(const comm::engine& host, std::span<const const_tensor_view> tensors,
                const options& opts, tensor_use use = {});
clearance clear(const comm::engine& host, std::span<const tensor> tensors, const options& opts,
                tensor_use use = {});

/// For its targets, if it has any.
clearance clear(const comm::engine& host, const intake& terms, const options& opts);

/// Makes `opts.stream` wait for tensors on this rank's GPU. Throws `exception`.
void order_after(const comm::engine& host, const clearance& ready, const options& opts);

/// On the host it is not zeroed; on this rank's GPU it is, in the order of `opts.stream`. Throws.
tensor allocate(const comm::engine& host, dtype type, const shape& extents, bool on_gpu,
                const options& opts);

/// Starts a step that moves data. `pieces` stand for its buffers if there are any, and are for
/// NCCL.
comm::step& start_moving(errand& e, detail::request args, const clearance& ready,
                         std::vector<backends::preparation::piece> pieces = {},
                         comm::step_terms terms = {});

}  // namespace convene::transfer
