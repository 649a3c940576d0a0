#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include <asio/any_io_executor.hpp>
#include <asio/async_result.hpp>
#include <asio/deferred.hpp>

#include <convene/detail/operation.hpp>
#include <convene/error.hpp>
#include <convene/options.hpp>
#include <convene/tensor_view.hpp>

namespace convene {

/// One rank's handle to a group, from `connect` or `local_world`. Copies refer to the same rank.
/// Once the last is dropped and its operations have ended, the rank leaves as by `close`.
///
/// Every operation below is an Asio operation, `f(args..., options = {}, token = asio::deferred)`
/// or `f(args..., token)`, and any thread may start it. For each of them:
///
/// - **Completion** is `void(error)`, exactly once, on the handler's executor, and never inside the
///   initiating call. Collectives match in the order in which each rank initiates them, and may
///   complete in any order. With `deferred`, initiation is the `co_await`.
/// - **Buffers** belong to the operation until it completes; everything else is copied by the call.
///   Only their dtype and size matter, not their shape or alignment. An input is not changed unless
///   it is also the output ("in place"); any other overlap is refused. After an error, outputs are
///   unspecified.
/// - **Errors**: `invalid_argument` for a wrong size, dtype, root, peer or overlap, before any
/// buffer
///   is written; `unsupported` for a device tensor or a dtype that cannot be reduced; `cancelled`;
///   `timed_out`. These end that one collective, on every rank that has not finished it. `mismatch`
///   if ranks differ in a collective, which fails all later operations too; `peer_lost` or `closed`
///   if it needs a rank that has died or left.
/// - **Cancellation** of type `terminal` or `partial` ends it promptly, whatever the other ranks
/// do.
class communicator {
 public:
  using executor_type = asio::any_io_executor;

  /// An empty handle. Starting an operation on it throws `exception` (`invalid_argument`).
  communicator() noexcept = default;

  /// Whether the handle refers to a group.
  explicit operator bool() const noexcept { return group_ != nullptr; }

  /// This rank, from 0; -1 for an empty handle.
  int rank() const noexcept;

  /// The number of ranks; 0 for an empty handle.
  int size() const noexcept;

  /// The executor on which operations make progress.
  executor_type get_executor() const noexcept;

  /// Reduces `in` across the ranks, element by element, into every rank's `out`.
  /// `in` and `out` have the same size. In place: they are the same memory.
  template <detail::completion_token Token = asio::deferred_t>
  auto all_reduce(const_tensor_view in, tensor_view out, const options& opts = {},
                  Token&& token = {}) const {
    return initiate(detail::request(kind::all_reduce, in, out, 0, opts),
                    std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto all_reduce(const_tensor_view in, tensor_view out, Token&& token) const {
    return all_reduce(in, out, options(), std::forward<Token>(token));
  }

  /// Reduces `in` across the ranks into the root's `out`, which has the same size. Other ranks'
  /// `out` is left alone and may be `{}`. In place: they are the same memory.
  template <detail::completion_token Token = asio::deferred_t>
  auto reduce(const_tensor_view in, tensor_view out, int root, const options& opts = {},
              Token&& token = {}) const {
    return initiate(detail::request(kind::reduce, in, out, root, opts), std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto reduce(const_tensor_view in, tensor_view out, int root, Token&& token) const {
    return reduce(in, out, root, options(), std::forward<Token>(token));
  }

  /// Reduces `in`, which is `size()` pieces as large as `out`, and gives piece r to rank r.
  /// In place: `out` is this rank's piece of `in`.
  template <detail::completion_token Token = asio::deferred_t>
  auto reduce_scatter(const_tensor_view in, tensor_view out, const options& opts = {},
                      Token&& token = {}) const {
    return initiate(detail::request(kind::reduce_scatter, in, out, 0, opts),
                    std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto reduce_scatter(const_tensor_view in, tensor_view out, Token&& token) const {
    return reduce_scatter(in, out, options(), std::forward<Token>(token));
  }

  /// Copies the root's `data` into every other rank's.
  template <detail::completion_token Token = asio::deferred_t>
  auto broadcast(tensor_view data, int root, const options& opts = {}, Token&& token = {}) const {
    return initiate(detail::request(kind::broadcast, {}, data, root, opts),
                    std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto broadcast(tensor_view data, int root, Token&& token) const {
    return broadcast(data, root, options(), std::forward<Token>(token));
  }

  /// Completes once every rank has started it.
  template <detail::completion_token Token = asio::deferred_t>
  auto barrier(const options& opts = {}, Token&& token = {}) const {
    return initiate(detail::request(kind::barrier, {}, {}, 0, opts), std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto barrier(Token&& token) const {
    return barrier(options(), std::forward<Token>(token));
  }

  /// Concatenates the ranks' `in`, in rank order, in every rank's `out`, which is `size()` times as
  /// large. In place: `in` is this rank's piece of `out`.
  template <detail::completion_token Token = asio::deferred_t>
  auto all_gather(const_tensor_view in, tensor_view out, const options& opts = {},
                  Token&& token = {}) const {
    return initiate(detail::request(kind::all_gather, in, out, 0, opts),
                    std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto all_gather(const_tensor_view in, tensor_view out, Token&& token) const {
    return all_gather(in, out, options(), std::forward<Token>(token));
  }

  /// As `all_gather`, where rank r gives `counts[r]` elements. All ranks pass the same `counts`.
  template <detail::completion_token Token = asio::deferred_t>
  auto all_gather_v(const_tensor_view in, tensor_view out, std::span<const std::size_t> counts,
                    const options& opts = {}, Token&& token = {}) const {
    return initiate(detail::request(kind::all_gather_v, in, out, 0, opts).with_counts({}, counts),
                    std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto all_gather_v(const_tensor_view in, tensor_view out, std::span<const std::size_t> counts,
                    Token&& token) const {
    return all_gather_v(in, out, counts, options(), std::forward<Token>(token));
  }

  /// Concatenates the ranks' `in`, in rank order, in the root's `out`. Other ranks' `out` is left
  /// alone and may be `{}`. In place: the root's `in` is its piece of `out`.
  template <detail::completion_token Token = asio::deferred_t>
  auto gather(const_tensor_view in, tensor_view out, int root, const options& opts = {},
              Token&& token = {}) const {
    return initiate(detail::request(kind::gather, in, out, root, opts), std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto gather(const_tensor_view in, tensor_view out, int root, Token&& token) const {
    return gather(in, out, root, options(), std::forward<Token>(token));
  }

  /// Gives piece r of the root's `in` to rank r's `out`. Other ranks' `in` is not read and may be
  /// `{}`. In place: the root's `out` is its piece of `in`.
  template <detail::completion_token Token = asio::deferred_t>
  auto scatter(const_tensor_view in, tensor_view out, int root, const options& opts = {},
               Token&& token = {}) const {
    return initiate(detail::request(kind::scatter, in, out, root, opts),
                    std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto scatter(const_tensor_view in, tensor_view out, int root, Token&& token) const {
    return scatter(in, out, root, options(), std::forward<Token>(token));
  }

  /// Sends piece r of `in` to rank r, and receives piece r of `out` from it. `in` and `out` have
  /// the same size, a multiple of `size()`, and do not overlap.
  template <detail::completion_token Token = asio::deferred_t>
  auto all_to_all(const_tensor_view in, tensor_view out, const options& opts = {},
                  Token&& token = {}) const {
    return initiate(detail::request(kind::all_to_all, in, out, 0, opts),
                    std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto all_to_all(const_tensor_view in, tensor_view out, Token&& token) const {
    return all_to_all(in, out, options(), std::forward<Token>(token));
  }

  /// As `all_to_all`, where piece r has `send_counts[r]` elements in `in` and `recv_counts[r]` in
  /// `out`. The counts add up to the sizes of the buffers.
  template <detail::completion_token Token = asio::deferred_t>
  auto all_to_all_v(const_tensor_view in, tensor_view out, std::span<const std::size_t> send_counts,
                    std::span<const std::size_t> recv_counts, const options& opts = {},
                    Token&& token = {}) const {
    return initiate(
        detail::request(kind::all_to_all_v, in, out, 0, opts).with_counts(send_counts, recv_counts),
        std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto all_to_all_v(const_tensor_view in, tensor_view out, std::span<const std::size_t> send_counts,
                    std::span<const std::size_t> recv_counts, Token&& token) const {
    return all_to_all_v(in, out, send_counts, recv_counts, options(), std::forward<Token>(token));
  }

  /// Sends `data` to `peer`, which may be this rank. Sends and receives match in order, per peer
  /// and `options::tag`. It may complete before its receive starts, or only afterwards.
  /// Cancelling it fails the receive that matches it.
  template <detail::completion_token Token = asio::deferred_t>
  auto send(const_tensor_view data, int peer, const options& opts = {}, Token&& token = {}) const {
    return initiate(detail::request(kind::send, data, {}, peer, opts), std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto send(const_tensor_view data, int peer, Token&& token) const {
    return send(data, peer, options(), std::forward<Token>(token));
  }

  /// Receives from `peer` into `data`, which has the dtype and size that were sent: otherwise it
  /// fails with `mismatch`, and the communicator goes on. Cancelled before it has matched, it
  /// leaves the message for the next receive.
  template <detail::completion_token Token = asio::deferred_t>
  auto recv(tensor_view data, int peer, const options& opts = {}, Token&& token = {}) const {
    return initiate(detail::request(kind::recv, {}, data, peer, opts), std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto recv(tensor_view data, int peer, Token&& token) const {
    return recv(data, peer, options(), std::forward<Token>(token));
  }

  /// Waits for this rank's pending operations, delivers what they sent, and leaves the group,
  /// without waiting for other ranks to close. Operations started afterwards fail with `closed`, as
  /// do those of other ranks that this one never started. Closing again succeeds. Cancelling it, or
  /// its timeout, ends only the wait.
  template <detail::completion_token Token = asio::deferred_t>
  auto close(const options& opts = {}, Token&& token = {}) const {
    return initiate(detail::request(kind::close, {}, {}, 0, opts), std::forward<Token>(token));
  }
  template <detail::completion_token Token>
  auto close(Token&& token) const {
    return close(options(), std::forward<Token>(token));
  }

 private:
  friend class detail::membership;
  using kind = detail::op_kind;

  [[noreturn]] static void throw_empty(kind what);

  template <class Token>
  auto initiate(detail::request&& args, Token&& token) const {
    if (!group_) throw_empty(args.kind);
    return asio::async_initiate<Token, void(error)>(detail::initiate_operation(group_), token,
                                                    std::move(args));
  }

  std::shared_ptr<detail::membership> group_;
};

}  // namespace convene
