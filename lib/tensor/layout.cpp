#include "tensor/layout.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

namespace convene {
namespace {

/// Evenly spaced blocks, such as consecutive ones, need no list.
void drop_needless_list(kernels::axis& a) noexcept {
  if (!a.list) return;
  const std::ptrdiff_t* const offsets = a.list.get();
  const std::ptrdiff_t step = a.extent > 1 ? offsets[1] - offsets[0] : 0;
  for (std::size_t i = 2; i < a.extent; ++i) {
    if (offsets[i] - offsets[i - 1] != step) return;
  }
  a = {a.extent, step};
}

/// Whether `outer` only continues `inner`, so that the two are one longer axis.
bool continues(const kernels::axis& outer, const kernels::axis& inner) noexcept {
  std::ptrdiff_t whole = 0;
  return !outer.list && !inner.list &&
         !__builtin_mul_overflow(inner.stride, inner.extent, &whole) && outer.stride == whole;
}

}  // namespace

std::pair<std::ptrdiff_t, std::ptrdiff_t> kernels::axis::bounds() const noexcept {
  if (!list) return std::minmax({std::ptrdiff_t{0}, at(extent - 1)});
  const auto [least, greatest] = std::ranges::minmax(std::span(list.get(), extent));
  return {least - *list, greatest - *list};
}

detail::strided_layout::strided_layout(std::size_t element_bytes, std::vector<kernels::axis> axes)
    : element_bytes_(element_bytes),
      axes_(std::move(axes)),
      run_bytes_(element_bytes),
      size_bytes_(element_bytes) {
  for (kernels::axis& a : std::views::reverse(axes_)) {
    drop_needless_list(a);
    size_bytes_ *= a.extent;
    if (a.extent == 1) continue;
    if (between_runs_.empty() && !a.list && std::cmp_equal(a.stride, run_bytes_)) {
      run_bytes_ *= a.extent;
    } else if (!between_runs_.empty() && continues(a, between_runs_.back())) {
      between_runs_.back().extent *= a.extent;
    } else {
      between_runs_.push_back(a);
    }
  }
}

kernels::strip detail::strided_layout::strip_at(std::size_t offset,
                                                std::size_t most) const noexcept {
  const kernels::axis& innermost = between_runs_.front();
  const std::size_t within = offset % run_bytes_;
  std::size_t rest = offset / run_bytes_;
  const std::size_t index = rest % innermost.extent;
  auto start = static_cast<std::ptrdiff_t>(within);
  for (const kernels::axis& a : between_runs_) {
    start += a.at(rest % a.extent);
    rest /= a.extent;
  }
  if (within > 0 || most < run_bytes_)
    return {start, std::min(most, run_bytes_ - within), 1, 0, nullptr};
  const std::size_t count = std::min(innermost.extent - index, most / run_bytes_);
  return {start,
          run_bytes_,
          count,
          innermost.stride,
          innermost.list ? innermost.list.get() + index : nullptr,
          innermost.extent - index - count};
}

}  // namespace convene
