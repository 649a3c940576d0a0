#pragma once

// Whether views share memory. Views that only interleave, as two column slices of a matrix do, are
// apart. That can take time in proportion to their runs, so do not call these under a loop's lock.

#include <optional>
#include <span>
#include <utility>

#include "tensor/buffer_cursor.hpp"

namespace convene::kernels {

/// All the memory of one view.
struct region {
  buffer_cursor cursor() const noexcept { return {first, strided, bytes}; }

  const void* first;
  const layout* strided;  ///< Null if it is contiguous.
  std::size_t bytes;
  bool is_written;
};

/// Whether two elements of a view share memory. One whose strides interleave so finely that it
/// would take more than a million runs to tell counts as overlapping.
bool overlaps_itself(const layout* strided);

/// Whether `part` is the very same memory, in the same order, as `whole` is from `offset` on.
bool is_part_of(const region& part, const region& whole, std::size_t offset) noexcept;

inline bool is_same_memory(const region& a, const region& b) noexcept {
  return a.bytes == b.bytes && is_part_of(a, b, 0);
}

/// Whether written regions may be `is_same_memory`, as tied weights are.
enum class ties : bool { refused, allowed };

/// The indices, in order, of two regions that overlap, and of which at least one is written. No
/// written region may overlap itself.
std::optional<std::pair<std::size_t, std::size_t>> find_overlap(std::span<const region> regions,
                                                                ties tied = ties::refused);

}  // namespace convene::kernels
