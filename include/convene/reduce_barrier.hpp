#pragma once

#include <convene/detail/asio_guard.hpp>
// The rest come after it, since an old Asio lacks some of its headers.
#include <cstdint>
#include <utility>

#include <asio/deferred.hpp>

#include <convene/detail/barrier_base.hpp>
#include <convene/tensor.hpp>

namespace convene {

/// A barrier for numbered parties, with a round for each key, that reduces their tensors. Any
/// number of rounds may be open, and a key can be used again as soon as its round is full.
class reduce_barrier : public detail::barrier_base {
 public:
  /// Throws `exception`: `invalid_argument` for fewer than 1 party, `limit_exceeded` past 4,096.
  reduce_barrier(const executor_type& executor, int parties);

  /// Waits until every party, from 0 to `parties() - 1`, has come with `key`. Their inputs are then
  /// folded once with `op`, in party order, in slices that leave the loop and other rounds free.
  ///
  /// - **Completion** is `void(error, tensor)`, on the handler's executor, never inside this call.
  ///   The result has the inputs' shape and dtype, and all the parties share its memory.
  /// - **The input** is not changed, and belongs to the call until it completes.
  /// - **Errors** for every party of the round, even one that comes later: `mismatch` if they
  ///   differ in shape, dtype or `op`; `unsupported` for a device tensor or a dtype that cannot be
  ///   reduced; `limit_exceeded` if there is no memory; `invalid_argument` for a bad input or `op`,
  ///   or if a party that is waiting comes again, which leaves the key's order in doubt until
  ///   `reset`. For this party alone: `invalid_argument` for a wrong `party`; `timed_out` after
  ///   `opts.timeout`, which has no default, with the missing parties as its `ranks()`. Also
  ///   `aborted`.
  /// - **Cancellation** of type `terminal` or `partial` gives `cancelled`. That, or a timeout,
  ///   takes this party out of the round and leaves the others waiting; but during the fold it
  ///   fails them all.
  template <detail::completion_token<tensor> Token = asio::deferred_t>
  auto wait(std::uint64_t key, int party, const_tensor_view input, reduce_op op,
            const options& opts = {}, Token&& token = {}) const {
    detail::contribution brought(key, party);
    brought.input = input;
    brought.op = op;
    return asio::async_initiate<Token, void(error, tensor)>(
        arrival<tensor>(), token, detail::wait_limits(opts), std::move(brought));
  }
  template <detail::completion_token<tensor> Token>
  auto wait(std::uint64_t key, int party, const_tensor_view input, reduce_op op,
            Token&& token) const {
    return wait(key, party, input, op, options(), std::forward<Token>(token));
  }

  /// The same, with `opts.op` as the reduction.
  template <detail::completion_token<tensor> Token = asio::deferred_t>
  auto wait(std::uint64_t key, int party, const_tensor_view input, const options& opts = {},
            Token&& token = {}) const {
    return wait(key, party, input, opts.op, opts, std::forward<Token>(token));
  }
  template <detail::completion_token<tensor> Token>
  auto wait(std::uint64_t key, int party, const_tensor_view input, Token&& token) const {
    return wait(key, party, input, options(), std::forward<Token>(token));
  }
};

}  // namespace convene
