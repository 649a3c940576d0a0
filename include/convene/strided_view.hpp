#pragma once

// Views of elements that need not be adjacent: slices, transposes and lists of blocks.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <ranges>
#include <type_traits>
#include <utility>
#include <vector>

#include <convene/tensor.hpp>
#include <convene/tensor_view.hpp>

namespace convene {
namespace detail {

class strided_layout;

}  // namespace detail

/// Elements that lie in any order, with any gaps. Use it as `strided_view` or `const_strided_view`.
///
/// An operation takes the elements in the row-major order of the view's shape, so the two ends of a
/// transfer may lie differently. It never touches what lies between them. As an output, a view in
/// which two elements share memory is `invalid_argument`.
///
/// Whatever converts to a `tensor_view` converts to one, which then borrows the memory. The result
/// of `slice`, `transposed` or `blocks` keeps alive the `tensor` that it comes from, if any,
/// and so does an operation or a batch that is given that result.
template <class Void>
class basic_strided_view : detail::tensor_base<Void> {
  using base = detail::tensor_base<Void>;
  using dense_view = std::conditional_t<std::is_const_v<Void>, const_tensor_view, tensor_view>;

 public:
  /// An empty view.
  basic_strided_view() noexcept = default;

  basic_strided_view(Void* first, convene::dtype type, const convene::shape& extents,
                     convene::device where = {}) noexcept
      : base(first, type, extents, where) {}

  template <std::convertible_to<dense_view> Dense>
  [[gnu::always_inline]] basic_strided_view(Dense&& dense)
      : base(as_dense(std::forward<Dense>(dense))) {}

  /// Contiguous elements, which `owner` keeps alive.
  basic_strided_view(const dense_view& dense, std::shared_ptr<const void> owner) noexcept
      : base(dense), owner_(std::move(owner)) {}

  /// A writable view converts to a read-only one.
  template <std::same_as<void> Writable>
    requires std::is_const_v<Void>
  basic_strided_view(const basic_strided_view<Writable>& view) noexcept
      : base(view.data(), view.dtype(), view.shape(), view.device()),
        layout_(view.layout_),
        owner_(view.owner_) {}

  /// The address of the first element.
  using base::data;
  using base::device;
  using base::dtype;
  using base::empty;
  using base::shape;
  /// These count the elements and their bytes, and not the gaps.
  using base::size;
  using base::size_bytes;

  /// Whether the elements are adjacent and in row-major order, as those of a `tensor` are.
  bool is_contiguous() const noexcept { return layout_ == nullptr; }

 private:
  template <class>
  friend class basic_strided_view;
  friend struct detail::view_access;

  static dense_view as_dense(dense_view dense) noexcept { return dense; }

  const detail::strided_layout* layout_ = nullptr;
  std::shared_ptr<const void> owner_;  // Keeps the layout alive, and the memory if that is owned.
};

using strided_view = basic_strided_view<void>;
using const_strided_view = basic_strided_view<const void>;

namespace detail {

/// The library's access to the private state of views and tensors.
struct view_access {
  /// Null if the view is contiguous.
  template <class Void>
  static const strided_layout* layout_of(const basic_strided_view<Void>& view) noexcept {
    return view.layout_;
  }

  template <class View>
  static const auto& owner_of(const View& view) noexcept {
    return view.owner_;
  }

  /// `first` has the view's shape, and the address of its first element. `owner` owns `layout`.
  static strided_view assemble(const tensor_view& first, const strided_layout* layout,
                               std::shared_ptr<const void> owner) noexcept {
    strided_view made(first, std::move(owner));
    made.layout_ = layout;
    return made;
  }
};

template <class Source>
concept view_source = std::same_as<std::remove_cvref_t<Source>, tensor> ||
                      std::convertible_to<Source, const_strided_view>;

/// A view of all of `source`. It is writable if that is, and shares the ownership of a `tensor`.
template <view_source Source>
auto whole_view(Source&& source) {
  if constexpr (std::same_as<std::remove_cvref_t<Source>, tensor>) {
    return strided_view(source, view_access::owner_of(source));
  } else if constexpr (std::convertible_to<Source, strided_view>) {
    return strided_view(std::forward<Source>(source));
  } else {
    return const_strided_view(std::forward<Source>(source));
  }
}

/// The type of a view of `Source`.
template <class Source>
using view_type = decltype(whole_view(std::declval<Source>()));

// Their results are writable only in name: the callers restore the constness of `whole`.
strided_view slice_of(const const_strided_view& whole, std::size_t dimension, std::size_t begin,
                      std::size_t end);
strided_view transpose_of(const const_strided_view& whole, std::size_t first, std::size_t second);
strided_view blocks_of(const const_strided_view& whole, const std::vector<std::int64_t>& indices,
                       std::size_t dimension);

}  // namespace detail

// These copy no element. `whole` is a tensor, a view, or a range of numbers that outlives the
// result, which is writable if `whole` is. They throw `exception` (`invalid_argument`) for a
// dimension or an index that is out of range.

/// The part of `whole` whose index in `dimension` is from `begin` up to, but not including, `end`.
template <detail::view_source Whole>
detail::view_type<Whole> slice(Whole&& whole, std::size_t dimension, std::size_t begin,
                               std::size_t end) {
  return detail::slice_of(detail::whole_view(std::forward<Whole>(whole)), dimension, begin, end);
}

/// `whole` with two of its dimensions exchanged.
template <detail::view_source Whole>
detail::view_type<Whole> transposed(Whole&& whole, std::size_t first, std::size_t second) {
  return detail::transpose_of(detail::whole_view(std::forward<Whole>(whole)), first, second);
}

/// The blocks of `whole` that have these indices in `dimension`, in that order: NumPy's
/// `whole[indices]`. The indices are copied. They may repeat, unless the view is an output.
template <detail::view_source Whole,
          std::ranges::input_range Indices = std::initializer_list<std::int64_t>>
  requires std::integral<std::ranges::range_value_t<Indices>>
detail::view_type<Whole> blocks(Whole&& whole, Indices&& indices, std::size_t dimension = 0) {
  std::vector<std::int64_t> list;
  if constexpr (std::ranges::sized_range<Indices>) list.reserve(std::ranges::size(indices));
  for (const auto index : indices) list.push_back(static_cast<std::int64_t>(index));
  return detail::blocks_of(detail::whole_view(std::forward<Whole>(whole)), list, dimension);
}

}  // namespace convene
