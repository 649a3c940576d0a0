#pragma once

// Applying a receiver's `intake` to an offer: choosing the tensors, and finding memory for them.

#include <string>
#include <vector>

#include "transfer/devices.hpp"

namespace convene::transfer {

/// A bitmap of the wanted tensors of a manifest. Empty `bits` mean that all are wanted.
class selection {
 public:
  static std::size_t bytes_for(std::size_t tensors) noexcept { return (tensors + 7) / 8; }

  bool has_all() const noexcept { return bits.empty(); }
  bool has(std::size_t index) const noexcept {
    return has_all() || (static_cast<unsigned char>(bits[index / 8]) >> (index % 8) & 1U) != 0;
  }
  void add(std::size_t index) noexcept {
    bits[index / 8] = static_cast<char>(bits[index / 8] | 1 << (index % 8));
  }

  std::string bits;
};

struct receive_buffers {
  /// Moves `taken` and `tensors` into a bundle.
  bundle result(int sender);

  selection wanted;
  manifest taken;               ///< The wanted entries of the offer, with its metadata.
  detail::buffer_list tensors;  ///< A buffer for each entry of `taken`.
  readiness ready;
};

/// Fails `op` if `manifest_bytes` are past the intake's cap.
void require_within_cap(const composed_op& op, std::size_t manifest_bytes, const intake& terms);

/// Fills in `wanted` and `taken`, or fails `op` if the offer does not meet the terms.
task choose_tensors(composed_op& op, const manifest& offered, const intake& terms,
                    receive_buffers& buffers);

/// Runs `choose_tensors`, and then fills in `tensors`. If `terms` have targets, the caller must
/// first set `buffers.ready` to their readiness.
task prepare_buffers(composed_op& op, const manifest& offered, const intake& terms,
                     receive_buffers& buffers);

}  // namespace convene::transfer
