#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include <convene/strided_view.hpp>

namespace convene::kernels {

/// One dimension of a view: regular, with a stride, or a list of blocks. Offsets are in bytes.
struct axis {
  /// Where `index` is, from index 0.
  std::ptrdiff_t at(std::size_t index) const noexcept {
    return list ? list.get()[index] - *list : stride * static_cast<std::ptrdiff_t>(index);
  }

  /// The least and the greatest result of `at`.
  std::pair<std::ptrdiff_t, std::ptrdiff_t> bounds() const noexcept;

  std::size_t extent = 1;
  std::ptrdiff_t stride = 0;
  std::shared_ptr<const std::ptrdiff_t> list = nullptr;  ///< If set, an offset for each index.
};

/// Consecutive runs of a layout that have one length, and differ only in the innermost axis.
struct strip {
  /// Where a run begins, from the view's first element.
  std::ptrdiff_t at(std::size_t run) const noexcept {
    return start + (list != nullptr ? list[run] - *list : pitch * static_cast<std::ptrdiff_t>(run));
  }

  std::size_t bytes() const noexcept { return width * count; }

  /// Up to `most` runs, from `run` on. Requires `run < count`.
  strip part(std::size_t run, std::size_t most) const noexcept {
    const std::size_t taken = std::min(most, count - run);
    const std::ptrdiff_t* const rest = list != nullptr ? list + run : nullptr;
    return {at(run), width, taken, pitch, rest, more + count - run - taken};
  }

  std::ptrdiff_t start;
  std::size_t width;
  std::size_t count;
  std::ptrdiff_t pitch;
  const std::ptrdiff_t* list;  ///< If set, it replaces `pitch`.
  std::size_t more = 0;        ///< How many runs follow in that axis. `at` can find those too.
};

}  // namespace convene::kernels

namespace convene::detail {

/// Where the elements of a view are, from its first. In row-major order they form *runs* of
/// adjacent bytes, which all have one length. It does not change, and is not empty.
class strided_layout {
 public:
  strided_layout(std::size_t element_bytes, std::vector<kernels::axis> axes);

  std::size_t element_bytes() const noexcept { return element_bytes_; }
  /// The view's dimensions, outermost first.
  const std::vector<kernels::axis>& axes() const noexcept { return axes_; }

  std::size_t run_bytes() const noexcept { return run_bytes_; }
  std::size_t size_bytes() const noexcept { return size_bytes_; }
  bool is_contiguous() const noexcept { return between_runs_.empty(); }

  /// The longest strip that begins `offset` bytes into the view's elements, and has no more than
  /// `most` bytes. Requires that the layout is not contiguous, and that `most` is above 0.
  kernels::strip strip_at(std::size_t offset, std::size_t most) const noexcept;

 private:
  std::size_t element_bytes_;
  std::vector<kernels::axis> axes_;
  std::vector<kernels::axis> between_runs_;  // As few axes as can reach every run, innermost first.
  std::size_t run_bytes_;
  std::size_t size_bytes_;
};

}  // namespace convene::detail

namespace convene::kernels {

using layout = detail::strided_layout;

/// The layout of a view, or null if it is contiguous.
template <class Void>
const layout* layout_of(const basic_strided_view<Void>& view) noexcept {
  return detail::view_access::layout_of(view);
}

/// A view whose first element, dtype and device are those of `first`.
strided_view make_view(const const_tensor_view& first, std::vector<axis> axes,
                       std::shared_ptr<const void> owner);

/// The box of `whole` that begins at `offset` and has `extents`, which must lie within it. It does
/// not keep the memory alive.
strided_view box_of(const const_strided_view& whole, const shape& offset, const shape& extents);

}  // namespace convene::kernels
