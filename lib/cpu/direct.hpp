#pragma once

// convene's own algorithms, as coroutines over the mesh. Their reductions fold in rank order.
// `one_step` must send the same frames as `exchange` and `reduce_at_receivers`.

#include <algorithm>
#include <bit>
#include <functional>

#include "cpu/call.hpp"
#include "cpu/routes.hpp"

namespace convene::cpu::direct {

/// The most bytes that a rank folds in one round of a reduction. Its scratch holds that much from
/// each peer, and so at most 2 MiB for a round.
constexpr std::size_t segment_bytes(int ranks) noexcept {
  return std::min((std::size_t{2} << 20) >> std::bit_width(static_cast<unsigned>(ranks - 1)),
                  slice_bytes);
}

/// Any operation that only moves data, in one step: each piece goes straight to its rank.
task exchange(call& c);

/// A dissemination barrier, in log2(size) steps.
task barrier(call& c);

/// A small operation in log2(size) steps: each rank that has an output gets every input, and
/// computes its result alone. Not for a broadcast, a barrier or `all_to_all_v`.
task doubling(call& c);

/// `all_reduce`, `reduce` or `reduce_scatter` in one step: each rank is sent all that it needs of
/// every input, and folds it.
task reduce_at_receivers(call& c);

/// `all_reduce` or `reduce` as a reduce-scatter and a gather, which moves the least data.
task reduce_in_shares(call& c);

/// How `reduce_in_shares` divides the work.
struct sharing {
  int owners = 0;           ///< How many ranks have a share, counted from rank 0.
  std::size_t largest = 0;  ///< The most bytes in one share of a round; at most `segment_bytes`.

  /// If set, it runs on each of this rank's shares after the fold and before the gather.
  std::function<task(std::span<std::byte>)> after_fold = nullptr;
};

task reduce_in_shares(call& c, sharing terms);

}  // namespace convene::cpu::direct
