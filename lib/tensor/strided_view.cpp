#include <array>
#include <utility>

#include <convene/strided_view.hpp>

#include "tensor/checks.hpp"
#include "tensor/layout.hpp"

namespace convene {
namespace {

using kernels::axis;

/// What a strided view owns.
struct layout_and_memory {
  kernels::layout layout;
  std::shared_ptr<const void> memory;
};

/// Leaves out the view's layout, so that views of views form no chain.
std::shared_ptr<const void> memory_owner_of(const const_strided_view& view) noexcept {
  const std::shared_ptr<const void>& owner = detail::view_access::owner_of(view);
  return view.is_contiguous() ? owner : static_cast<const layout_and_memory*>(owner.get())->memory;
}

/// A view while it is being cut and turned.
class view_builder {
 public:
  view_builder(const const_strided_view& whole, std::string_view operation)
      : whole_(whole), operation_(operation), first_(static_cast<const std::byte*>(whole.data())) {
    if (const error e = kernels::check_memory(first_, whole.size(), whole.dtype(), "tensor"))
      throw exception(core::within(operation, e));
    if (const kernels::layout* const layout = kernels::layout_of(whole)) {
      axes_ = layout->axes();
      return;
    }
    axes_.resize(whole.shape().dimensions());
    // An empty tensor has no memory to step through, and its other extents may be huge.
    std::size_t stride = whole.empty() ? 0 : size_of(whole.dtype());
    for (std::size_t d = axes_.size(); d-- > 0; stride *= axes_[d].extent)
      axes_[d] = {whole.shape()[d], static_cast<std::ptrdiff_t>(stride)};
  }

  axis& operator[](std::size_t dimension) {
    if (dimension < axes_.size()) return axes_[dimension];
    core::raise(errc::invalid_argument, "{}: the shape {} has no dimension {}", operation_,
                to_string(whole_.shape()), static_cast<std::int64_t>(dimension));
  }

  void narrow(axis& a, std::size_t begin, std::size_t extent) noexcept {
    if (extent > 0) first_ += a.at(begin);
    if (a.list) a.list = {a.list, a.list.get() + begin};
    a.extent = extent;
  }

  void select(axis& a, const std::vector<std::int64_t>& indices) {
    const auto offsets = std::make_shared<std::vector<std::ptrdiff_t>>();
    offsets->reserve(indices.size());
    for (const std::int64_t index : indices)
      offsets->push_back(a.at(static_cast<std::size_t>(index)));
    if (!offsets->empty()) first_ += offsets->front();
    a = {indices.size(), 0, {offsets, offsets->data()}};
  }

  strided_view finish(std::shared_ptr<const void> owner) {
    return kernels::make_view({first_, whole_.dtype(), shape(), whole_.device()}, std::move(axes_),
                              std::move(owner));
  }
  strided_view finish() { return finish(memory_owner_of(whole_)); }

 private:
  const const_strided_view& whole_;
  std::string_view operation_;
  const std::byte* first_;
  std::vector<axis> axes_;
};

}  // namespace

strided_view kernels::make_view(const const_tensor_view& first, std::vector<axis> axes,
                                std::shared_ptr<const void> owner) {
  std::array<std::size_t, shape::max_dimensions> extents{};
  std::ranges::transform(axes, extents.begin(), &axis::extent);
  const tensor_view dense(const_cast<void*>(first.data()), first.dtype(),
                          shape(std::span(extents).first(axes.size())), first.device());
  if (dense.empty()) return {dense, std::move(owner)};
  layout lie(size_of(first.dtype()), std::move(axes));
  if (lie.is_contiguous()) return {dense, std::move(owner)};
  const auto made = std::make_shared<const layout_and_memory>(
      layout_and_memory{std::move(lie), std::move(owner)});
  return detail::view_access::assemble(dense, &made->layout, made);
}

strided_view kernels::box_of(const const_strided_view& whole, const shape& offset,
                             const shape& extents) {
  view_builder view(whole, "a box");
  for (std::size_t d = 0; d < extents.dimensions(); ++d)
    view.narrow(view[d], offset[d], extents[d]);
  return view.finish(nullptr);
}

strided_view detail::slice_of(const const_strided_view& whole, std::size_t dimension,
                              std::size_t begin, std::size_t end) {
  view_builder view(whole, "slice");
  axis& cut = view[dimension];
  if (begin > end || end > cut.extent) {
    core::raise(errc::invalid_argument,
                "slice: {} to {} is not within dimension {} of the shape {}",
                static_cast<std::int64_t>(begin), static_cast<std::int64_t>(end), dimension,
                to_string(whole.shape()));
  }
  view.narrow(cut, begin, end - begin);
  return view.finish();
}

strided_view detail::transpose_of(const const_strided_view& whole, std::size_t first,
                                  std::size_t second) {
  view_builder view(whole, "transposed");
  std::swap(view[first], view[second]);
  return view.finish();
}

strided_view detail::blocks_of(const const_strided_view& whole,
                               const std::vector<std::int64_t>& indices, std::size_t dimension) {
  view_builder view(whole, "blocks");
  axis& pool = view[dimension];
  for (std::size_t i = 0; i < indices.size(); ++i) {
    if (indices[i] >= 0 && std::cmp_less(indices[i], pool.extent)) continue;
    core::raise(errc::invalid_argument,
                "blocks: entry {} of the indices is {}, which is not within dimension {} of the "
                "shape {}",
                i, indices[i], dimension, to_string(whole.shape()));
  }
  view.select(pool, indices);
  return view.finish();
}

}  // namespace convene
