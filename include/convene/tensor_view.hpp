#pragma once

#include <cstddef>
#include <optional>
#include <ranges>
#include <span>
#include <type_traits>

#include <convene/device.hpp>
#include <convene/dtype.hpp>
#include <convene/shape.hpp>

namespace convene {
namespace detail {

/// Throws unless `data` can be read as the C++ type that the last three arguments describe.
void check_access(dtype actual, const void* data, std::optional<dtype> wanted, std::size_t size,
                  std::size_t alignment);

/// A range of numbers that outlives the expression, and that `Void*` may point into.
template <class Range, class Void>
concept viewable_range =
    std::ranges::contiguous_range<Range> && std::ranges::sized_range<Range> &&
    std::ranges::borrowed_range<Range> && element<std::ranges::range_value_t<Range>> &&
    std::is_convertible_v<std::remove_reference_t<std::ranges::range_reference_t<Range>>*, Void*>;

/// The accessors that views and tensors share. `Void` is `void` or `const void`.
template <class Void>
class tensor_base {
 public:
  Void* data() const noexcept { return data_; }
  convene::dtype dtype() const noexcept { return dtype_; }
  const convene::shape& shape() const noexcept { return shape_; }
  convene::device device() const noexcept { return device_; }

  /// The number of elements.
  std::size_t size() const noexcept { return shape_.elements(); }
  std::size_t size_bytes() const noexcept { return size() * size_of(dtype_); }
  bool empty() const noexcept { return size() == 0; }

  /// The elements as a span of `T`, which is the dtype's own C++ type. Where C++ has none, as for
  /// `bfloat16`, any type of that size will do. Throws `exception` (`invalid_argument`) for
  /// another type, or if the data is not aligned for `T`.
  template <class T>
  auto as() const {
    using value = std::conditional_t<std::is_const_v<Void>, const T, T>;
    if (empty()) return std::span<value>();
    check_access(dtype_, data_, find_dtype<std::remove_const_t<T>>(), sizeof(T), alignof(T));
    return std::span<value>(static_cast<value*>(data_), size());
  }

 protected:
  tensor_base() noexcept = default;
  tensor_base(Void* data, convene::dtype type, const convene::shape& extents,
              convene::device where) noexcept
      : data_(data), shape_(extents), dtype_(type), device_(where) {}

 private:
  Void* data_ = nullptr;
  convene::shape shape_{0};
  convene::dtype dtype_ = convene::dtype::uint8;
  convene::device device_;
};

}  // namespace detail

/// Contiguous, writable elements that belong to someone else. `{}` is empty.
class tensor_view : public detail::tensor_base<void> {
 public:
  tensor_view() noexcept = default;

  tensor_view(void* data, convene::dtype type, const convene::shape& extents,
              convene::device where = {}) noexcept
      : tensor_base(data, type, extents, where) {}

  /// From a span, or an lvalue contiguous range of numbers.
  template <detail::viewable_range<void> Range>
  tensor_view(Range&& range)
      : tensor_view(std::ranges::data(range), dtype_of<std::ranges::range_value_t<Range>>,
                    convene::shape(std::ranges::size(range))) {}
};

/// Contiguous, read-only elements that belong to someone else. `{}` is empty.
class const_tensor_view : public detail::tensor_base<const void> {
 public:
  const_tensor_view() noexcept = default;

  const_tensor_view(const void* data, convene::dtype type, const convene::shape& extents,
                    convene::device where = {}) noexcept
      : tensor_base(data, type, extents, where) {}

  const_tensor_view(const tensor_view& view) noexcept
      : tensor_base(view.data(), view.dtype(), view.shape(), view.device()) {}

  /// From a span, or an lvalue contiguous range of numbers.
  template <detail::viewable_range<const void> Range>
  const_tensor_view(Range&& range)
      : const_tensor_view(std::ranges::data(range), dtype_of<std::ranges::range_value_t<Range>>,
                          convene::shape(std::ranges::size(range))) {}
};

// g++ 12 destroys some temporaries of a co_await expression twice, which is harmless only to these.
static_assert(std::is_trivially_copyable_v<tensor_view>);
static_assert(std::is_trivially_copyable_v<const_tensor_view>);

}  // namespace convene
