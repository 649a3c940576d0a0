#pragma once

// What a receiver takes of an offer, and where that goes.

#include <string>
#include <vector>

#include "transfer/devices.hpp"

namespace convene::transfer {

/// A bit for each tensor of a manifest. With none at all, it has every tensor.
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

struct landing {
  /// Gives up what has been taken.
  bundle result(int sender);

  selection wanted;
  manifest taken;
  std::vector<tensor> tensors;  ///< As `taken` describes them.
  clearance ready;
};

/// Fails the errand if `manifest_bytes` are past the intake's cap.
void require_within_cap(const errand& e, std::size_t manifest_bytes, const intake& terms);

/// Fills in `wanted` and `taken`, or fails the errand if the offer does not meet the terms.
task choose_tensors(errand& e, const manifest& offered, const intake& terms, landing& l);

/// The same, and then finds the tensors. If there are targets, `l.ready` is theirs already.
task prepare_landing(errand& e, const manifest& offered, const intake& terms, landing& l);

}  // namespace convene::transfer
