#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstring>
#include <functional>
#include <iterator>
#include <memory>
#include <ranges>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <convene/detail/transfer_calls.hpp>

namespace convene {
namespace detail {

/// A value is moved to the result under the engine's lock, which for a struct is a copy.
inline constexpr std::size_t max_fixed_value_bytes = std::size_t{64} << 10;

/// Whether `T` is known to hold an address, which would mean nothing on another rank.
template <class T>
constexpr bool holds_address() noexcept {
  if constexpr (std::is_pointer_v<T> || std::is_member_function_pointer_v<T> ||
                std::input_or_output_iterator<T> || std::ranges::borrowed_range<T> ||
                std::is_reference_v<std::unwrap_reference_t<T>> ||
                std::is_base_of_v<tensor_base<void>, T> ||
                std::is_base_of_v<tensor_base<const void>, T>) {
    return true;
  } else if constexpr (requires { requires !std::same_as<typename T::value_type, T>; }) {
    return holds_address<typename T::value_type>();  // As in an `array` or an `optional`.
  } else {
    return false;
  }
}

template <class T>
concept fixed_value = std::is_trivially_copyable_v<T> && std::is_default_constructible_v<T> &&
                      sizeof(T) <= max_fixed_value_bytes && !holds_address<T>();

/// `vector<bool>` is left out, since its elements are not in memory as such.
template <class T>
concept vector_value = std::same_as<T, std::vector<typename T::value_type>> &&
                       fixed_value<typename T::value_type> && std::ranges::contiguous_range<T>;

template <class T>
concept broadcastable = fixed_value<T> || std::same_as<T, std::string> || vector_value<T>;

enum class value_kind { fixed, string, vector };

/// A call of `broadcast_value`, with the value's type erased.
class value_call : public comm_call {
 public:
  /// The bytes of the value's elements, of which a fixed value has one.
  virtual std::span<std::byte> contents() noexcept = 0;

  /// Leaves a string or a vector with no elements.
  virtual void clear() noexcept = 0;

  /// Makes room in a string or a vector for `length` elements, and adds up to `most` of those that
  /// it lacks. It runs the elements' constructors, and may throw.
  virtual void grow(std::size_t length, std::size_t most) = 0;

  /// Moves the value to the result.
  virtual void deliver() noexcept = 0;

  std::size_t bytes() const noexcept override { return known_bytes; }

  const value_kind sort;
  const std::size_t element_bytes;
  std::size_t known_bytes = 0;  ///< The size of the root's value, once this rank knows it.

 protected:
  value_call(value_kind kind, std::size_t element, int root, const options& opts) noexcept
      : comm_call(op_args(op_kind::broadcast_value, {}, {}, root, opts)),
        sort(kind),
        element_bytes(element) {}
  ~value_call() = default;
};

template <class T>
class fixed_value_call : public value_call {
 public:
  std::span<std::byte> contents() noexcept override {
    return std::as_writable_bytes(std::span(std::addressof(value_), 1));
  }
  void clear() noexcept override {}
  void grow(std::size_t /*length*/, std::size_t /*most*/) override {}
  void deliver() noexcept override {
    [[maybe_unused]] void* const place = std::addressof(result_of<T>(*this));
    // An empty result shares its address with other members.
    if constexpr (!std::is_empty_v<T>) std::memcpy(place, std::addressof(value_), sizeof(T));
  }

 protected:
  fixed_value_call(T&& value, int root, const options& opts) noexcept
      : value_call(value_kind::fixed, sizeof(T), root, opts), value_(std::move(value)) {}
  ~fixed_value_call() = default;

 private:
  T value_;
};

template <class T>
class sequence_call : public value_call {
 public:
  std::span<std::byte> contents() noexcept override {
    return std::as_writable_bytes(std::span(value_));
  }
  void clear() noexcept override { value_.clear(); }
  void grow(std::size_t length, std::size_t most) override {
    value_.reserve(length);
    value_.resize(std::min(length, value_.size() + most));
  }
  void deliver() noexcept override { result_of<T>(*this).swap(value_); }

 protected:
  sequence_call(T&& value, int root, const options& opts) noexcept
      : value_call(vector_value<T> ? value_kind::vector : value_kind::string,
                   sizeof(typename T::value_type), root, opts),
        value_(std::move(value)) {}
  ~sequence_call() = default;

 private:
  T value_;
};

void start(comm_handle& target, value_call& call, const asio::cancellation_slot& slot);

}  // namespace detail

/// Gives every rank the `value` of `root`. The other ranks pass any value of the same type, and
/// need not know the length. The type is a `std::string`, a trivially copyable and default
/// constructible type of up to 64 KiB, or a `std::vector` of such a type other than `bool`. Values
/// travel as their bytes, so pointers and views do not compile, and a struct must not hold any.
///
/// - **Completion** is `void(error, T)`, on the root too. After an error the result is `T()`.
/// - **Buffers**: there are none, since the call keeps `value`. Move a large one in.
/// - **Errors**: `mismatch`, which breaks the communicator, if the ranks differ in the root, in the
///   kind of value, or in the size of it or of its elements; `invalid_argument` for a root that is
///   no rank; `limit_exceeded` if a rank has no memory for the value, although the others may have
///   succeeded. The other errors, and **cancellation**, are those of any collective.
template <detail::broadcastable T, detail::completion_token<T> Token = asio::deferred_t>
auto broadcast_value(const communicator& comm, T value, int root, const options& opts = {},
                     Token&& token = {}) {
  if (!comm) detail::throw_empty_handle(detail::op_kind::broadcast_value);
  using call = std::conditional_t<detail::fixed_value<T>, detail::fixed_value_call<T>,
                                  detail::sequence_call<T>>;
  using initiation = detail::initiation<detail::comm_handle, call, T>;
  return asio::async_initiate<Token, void(error, T)>(initiation(detail::handle_of(comm)), token,
                                                     std::move(value), root, opts);
}
template <detail::broadcastable T, detail::completion_token<T> Token>
auto broadcast_value(const communicator& comm, T value, int root, Token&& token) {
  return convene::broadcast_value(comm, std::move(value), root, options(),
                                  std::forward<Token>(token));
}

}  // namespace convene
