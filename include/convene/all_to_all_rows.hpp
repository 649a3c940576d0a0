#pragma once

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include <convene/detail/transfer_calls.hpp>

namespace convene {

/// The result of `all_to_all_rows`.
struct received_rows {
  // Not an aggregate, since g++ 12 destroys those twice in a co_await expression.
  received_rows() noexcept = default;

  std::size_t size_bytes() const noexcept { return rows.size_bytes(); }

  tensor rows;                      ///< Rank 0's rows, then rank 1's and so on, each in order.
  std::vector<std::size_t> counts;  ///< How many came from each rank.
};

namespace detail {

class rows_call : public comm_call {
 public:
  std::size_t bytes() const noexcept override { return in.size_bytes(); }

  const const_strided_view in;

 protected:
  rows_call(op_args&& arguments, const_strided_view&& input) noexcept
      : comm_call(std::move(arguments)), in(std::move(input)) {}
  ~rows_call() = default;
};

void start(comm_handle& target, rows_call& call, const asio::cancellation_slot& slot);

}  // namespace detail

/// Deals out the rows of `in`, which are its slices along dimension 0: rank 0 gets the first
/// `send_counts[0]`, rank 1 the next `send_counts[1]`, and so on. No rank needs to know what it
/// will receive. A second call, with the result's `counts`, takes every row back to where it was.
/// Any count may be 0; a rank with no rows still passes their dtype, shape and device.
///
/// - **Completion** is `void(error, received_rows)`. The tensor is new, and on the device of `in`.
///   On a GPU it is allocated on `opts.stream` once the counts are known, so the operation also
///   waits for the work that is on that stream by then. After an error the result is empty.
/// - **Buffers**: `in` belongs to the operation until then, and is not changed. The call copies
///   `send_counts`.
/// - **Errors**: `mismatch`, which breaks the communicator, if the ranks differ in the dtype, the
///   shape of a row or the kind of device; `invalid_argument` for a scalar, or unless there is a
///   count for each rank and they add up to the rows; `limit_exceeded` if a rank has no memory for
///   its rows. The other errors, and **cancellation**, are those of any collective.
template <detail::completion_token<received_rows> Token = asio::deferred_t>
auto all_to_all_rows(const communicator& comm, const const_strided_view& in,
                     std::span<const std::size_t> send_counts, const options& opts = {},
                     Token&& token = {}) {
  constexpr detail::op_kind kind = detail::op_kind::all_to_all_rows;
  if (!comm) detail::throw_empty_handle(kind);
  using initiation = detail::initiation<detail::comm_handle, detail::rows_call, received_rows>;
  return asio::async_initiate<Token, void(error, received_rows)>(
      initiation(detail::handle_of(comm)), token,
      detail::op_args(kind, {}, {}, 0, opts).with_counts(send_counts, {}), in);
}
template <detail::completion_token<received_rows> Token>
auto all_to_all_rows(const communicator& comm, const const_strided_view& in,
                     std::span<const std::size_t> send_counts, Token&& token) {
  return all_to_all_rows(comm, in, send_counts, options(), std::forward<Token>(token));
}

}  // namespace convene
