#pragma once

// convene's own algorithms, as coroutines over the mesh. Their reductions fold in rank order.

#include <algorithm>
#include <bit>
#include <functional>

#include "cpu/call.hpp"
#include "cpu/routes.hpp"

namespace convene::cpu::direct {

/// The most that a rank folds in one round of a reduction. Its scratch holds that much from each
/// peer.
constexpr std::size_t segment_bytes(int ranks) noexcept {
  return std::min((std::size_t{2} << 20) >> std::bit_width(static_cast<unsigned>(ranks - 1)),
                  slice_bytes);
}

/// Any operation that only moves data, in one step: each piece goes straight to its rank.
task exchange(call& c);

/// A dissemination barrier, in log2(size) steps.
task barrier(call& c);

/// A small operation in log2(size) steps: each rank that has a result gets every input, and works
/// it out alone. Not for a broadcast, a barrier or `all_to_all_v`.
task doubling(call& c);

/// Any reduction, in one step: each rank is sent all that it needs of every input, and folds it.
task reduce_at_receivers(call& c);

/// `all_reduce` or `reduce` as a reduce-scatter and a gather, which moves the least data.
task reduce_in_shares(call& c);

/// How `reduce_in_shares` divides the work.
struct sharing {
  int owners = 0;           ///< Only the first so many ranks have a share.
  std::size_t largest = 0;  ///< Of a share in one round; at most `segment_bytes`.

  /// If set, it is run on each share after the folding and before the gathering.
  std::function<task(std::span<std::byte>)> after_fold = nullptr;
};

task reduce_in_shares(call& c, sharing terms);

}  // namespace convene::cpu::direct
