#pragma once

// A strided view as the 2-D copies that CUDA can make: rows of one width, a fixed distance apart.

#include <limits>
#include <string_view>

#include "core/failure.hpp"
#include "tensor/buffer_cursor.hpp"

namespace convene::kernels {

/// Each copy takes the launch thread some microseconds, in which it serves no other operation.
inline constexpr std::size_t max_2d_copies = 65'536;

/// Whether one `cudaMemcpy2D` can move the strip. Its pitch has the limit of `cudaDeviceProp`.
inline bool is_one_2d_copy(const strip& runs) noexcept {
  return runs.list == nullptr && std::cmp_greater_equal(runs.pitch, runs.width) &&
         runs.pitch <= std::numeric_limits<int>::max();
}

/// Calls `copy(first, pitch, width, rows)` for each copy, in the order of the message.
template <class Copy>
void for_each_2d_copy(const buffer_cursor& strided, Copy copy) {
  strided.for_each_strip(strided.size(), [&copy](std::byte* first, const strip& runs) {
    if (is_one_2d_copy(runs))
      return copy(first + runs.start, static_cast<std::size_t>(runs.pitch), runs.width, runs.count);
    for (std::size_t i = 0; i < runs.count; ++i)
      copy(first + runs.at(i), runs.width, runs.width, std::size_t{1});
  });
}

/// Returns `unsupported` if the view on a GPU that `name` describes would take too many copies.
inline error check_2d_copies(const layout& strided, std::string_view name) {
  const strip first = strided.strip_at(0, strided.size_bytes());
  const std::size_t copies =
      strided.size_bytes() / (is_one_2d_copy(first) ? first.bytes() : first.width);
  if (copies <= max_2d_copies) return {};
  return core::failure(
      errc::unsupported,
      "{} is on a GPU, and so scattered that it would take {} of CUDA's 2-D copies, "
      "where the limit is {}; make it contiguous first",
      name, copies, max_2d_copies);
}

}  // namespace convene::kernels
