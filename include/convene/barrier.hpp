#pragma once

#include <convene/detail/asio_guard.hpp>
// The rest come after it, since an old Asio lacks some of its headers.
#include <cstddef>
#include <utility>

#include <asio/deferred.hpp>

#include <convene/detail/barrier_base.hpp>

namespace convene {

/// Holds coroutines until `parties` of them wait, like asyncio's barrier, round after round.
class barrier : public detail::barrier_base {
 public:
  /// Throws `exception` (`invalid_argument`) for fewer than 1 party.
  barrier(const executor_type& executor, int parties);

  /// Waits until the round is full. The next to come starts a new one.
  ///
  /// - **Completion** is `void(error, std::size_t)`, on the handler's executor, never inside this
  ///   call. The result is how many of the round's parties came before this one.
  /// - **Errors**: `aborted`, and `timed_out` after `opts.timeout`, which has no default.
  /// - **Cancellation** of any type gives `cancelled`. That, or a timeout, takes this party out of
  ///   the round and leaves the others waiting. Once the round is full, it is too late for either.
  template <detail::completion_token<std::size_t> Token = asio::deferred_t>
  auto wait(const options& opts = {}, Token&& token = {}) const {
    return asio::async_initiate<Token, void(error, std::size_t)>(arrival<std::size_t>(), token,
                                                                 detail::wait_limits(opts));
  }
  template <detail::completion_token<std::size_t> Token>
  auto wait(Token&& token) const {
    return wait(options(), std::forward<Token>(token));
  }
};

}  // namespace convene
