#pragma once

// Collectives that allocate their results, on the inputs' device, and that compare shapes.
//
// Each takes one place in the order of collectives. Ranks that differ in a shape, a dtype, the
// reduction or the kind of device get `mismatch`, which names both sides and breaks the
// communicator. Inputs are never changed. After an error the result is empty.

#include <concepts>
#include <new>
#include <ranges>
#include <type_traits>
#include <utility>
#include <vector>

#include <convene/detail/transfer_calls.hpp>

namespace convene {

/// Views of some tensors: from a range of tensors, views or vectors, or as `{a, b, c}`.
class tensor_list {
 public:
  template <std::ranges::input_range Range>
    requires std::convertible_to<std::ranges::range_reference_t<Range>, const_strided_view> &&
             (std::ranges::borrowed_range<Range> ||
              std::is_trivially_copyable_v<std::ranges::range_value_t<Range>>)
  tensor_list(Range&& range) {
    keep([&](auto& views) {
      for (auto&& each : range) views.emplace_back(each);
    });
  }

  // Not an `initializer_list`, which g++ 12 cannot keep across a `co_await`.
  template <std::convertible_to<const_strided_view>... Views>
  tensor_list(Views&&... given) {
    keep([&](auto& views) { views = {const_strided_view(std::forward<Views>(given))...}; });
  }

  std::vector<const_strided_view> views() && noexcept { return std::move(views_); }

  /// False if there was no memory for the views. An operation then fails with `limit_exceeded`.
  bool is_whole() const noexcept { return is_whole_; }

 private:
  template <class Fill>
  void keep(Fill fill) try {
    fill(views_);
  } catch (const std::bad_alloc&) {
    is_whole_ = false;
  }

  std::vector<const_strided_view> views_;
  bool is_whole_ = true;
};

namespace detail {

template <class Result, class Token>
auto initiate_allocating(const communicator& comm, op_kind kind, tensor_list inputs,
                         const options& opts, Token&& token) {
  transfer_args args(kind, 0, opts);
  args.lacks_inputs = !inputs.is_whole();
  args.inputs = std::move(inputs).views();
  return initiate_transfer<Result>(handle_of(comm), std::move(args), std::forward<Token>(token));
}

}  // namespace detail

/// Concatenates the ranks' `in` along dimension 0, in rank order. **Completion** is
/// `void(error, tensor)`. A scalar is `invalid_argument`.
template <detail::completion_token<tensor> Token = asio::deferred_t>
auto all_gather_tensor(const communicator& comm, const const_strided_view& in,
                       const options& opts = {}, Token&& token = {}) {
  return detail::initiate_allocating<tensor>(comm, detail::op_kind::all_gather_tensor, in, opts,
                                             std::forward<Token>(token));
}
template <detail::completion_token<tensor> Token>
auto all_gather_tensor(const communicator& comm, const const_strided_view& in, Token&& token) {
  return all_gather_tensor(comm, in, options(), std::forward<Token>(token));
}

/// Gives every rank's `in`, by rank. **Completion** is `void(error, std::vector<tensor>)`, and the
/// results share one allocation.
template <detail::completion_token<std::vector<tensor>> Token = asio::deferred_t>
auto all_gather_list(const communicator& comm, const const_strided_view& in,
                     const options& opts = {}, Token&& token = {}) {
  return detail::initiate_allocating<std::vector<tensor>>(comm, detail::op_kind::all_gather_list,
                                                          in, opts, std::forward<Token>(token));
}
template <detail::completion_token<std::vector<tensor>> Token>
auto all_gather_list(const communicator& comm, const const_strided_view& in, Token&& token) {
  return all_gather_list(comm, in, options(), std::forward<Token>(token));
}

/// Reduces `in` across the ranks, divides that along dimension 0, and gives piece r to rank r.
/// **Completion** is `void(error, tensor)`. A scalar, or a first extent that the number of ranks
/// does not divide, is `invalid_argument`.
template <detail::completion_token<tensor> Token = asio::deferred_t>
auto reduce_scatter_tensor(const communicator& comm, const const_strided_view& in,
                           const options& opts = {}, Token&& token = {}) {
  return detail::initiate_allocating<tensor>(comm, detail::op_kind::reduce_scatter_tensor, in, opts,
                                             std::forward<Token>(token));
}
template <detail::completion_token<tensor> Token>
auto reduce_scatter_tensor(const communicator& comm, const const_strided_view& in, Token&& token) {
  return reduce_scatter_tensor(comm, in, options(), std::forward<Token>(token));
}

/// Reduces entry r of `in` across the ranks, and gives it to rank r. `in` has one entry for each
/// rank, of one dtype and device and of any shapes. **Completion** is `void(error, tensor)`.
template <detail::completion_token<tensor> Token = asio::deferred_t>
auto reduce_scatter_list(const communicator& comm, tensor_list in, const options& opts = {},
                         Token&& token = {}) {
  return detail::initiate_allocating<tensor>(comm, detail::op_kind::reduce_scatter_list,
                                             std::move(in), opts, std::forward<Token>(token));
}
template <detail::completion_token<tensor> Token>
auto reduce_scatter_list(const communicator& comm, tensor_list in, Token&& token) {
  return reduce_scatter_list(comm, std::move(in), options(), std::forward<Token>(token));
}

/// Reduces each entry of `in` across the ranks, all in one operation. The entries, of which there
/// may be none, have one dtype and device and any shapes. **Completion** is
/// `void(error, std::vector<tensor>)`, and the results share one allocation.
template <detail::completion_token<std::vector<tensor>> Token = asio::deferred_t>
auto all_reduce_list(const communicator& comm, tensor_list in, const options& opts = {},
                     Token&& token = {}) {
  return detail::initiate_allocating<std::vector<tensor>>(
      comm, detail::op_kind::all_reduce_list, std::move(in), opts, std::forward<Token>(token));
}
template <detail::completion_token<std::vector<tensor>> Token>
auto all_reduce_list(const communicator& comm, tensor_list in, Token&& token) {
  return all_reduce_list(comm, std::move(in), options(), std::forward<Token>(token));
}

}  // namespace convene
