#pragma once

#include <asio/associator.hpp>
#include <asio/bind_allocator.hpp>
#include <asio/bind_cancellation_slot.hpp>
#include <asio/bind_executor.hpp>
#include <asio/bind_immediate_executor.hpp>
#include <asio/consign.hpp>
#include <asio/detail/timed_cancel_op.hpp>

#include <convene/detail/completion.hpp>

namespace convene::detail {

/// Whether a handler's wrapper only calls that handler, and so starts no further operation.
template <class Wrapper>
inline constexpr bool only_forwards = false;
template <class... T>
inline constexpr bool only_forwards<asio::allocator_binder<T...>> = true;
template <class... T>
inline constexpr bool only_forwards<asio::cancellation_slot_binder<T...>> = true;
template <class... T>
inline constexpr bool only_forwards<asio::executor_binder<T...>> = true;
template <class... T>
inline constexpr bool only_forwards<asio::immediate_executor_binder<T...>> = true;
template <class... T>
inline constexpr bool only_forwards<asio::detail::consign_handler<T...>> = true;
template <class... T>
inline constexpr bool only_forwards<asio::detail::timed_cancel_op_handler<T...>> = true;

/// An Asio associator that finds the `eager_handler`, if any, inside a handler's wrappers.
template <class Handler, class Default = eager_link>
struct associated_eager {
  using type = eager_link;

  static eager_link get(const Handler& handler, const Default& /*unused*/ = {}) noexcept {
    using unwrapped = asio::associator<associated_eager, Handler, Default>;
    if constexpr (requires { handler.eager_state(); }) {
      return {handler.eager_state(), true};
    } else if constexpr (requires { typename unwrapped::type; }) {
      eager_link inner = unwrapped::get(handler);
      inner.is_last_step &= only_forwards<Handler>;
      return inner;
    } else {
      return {};
    }
  }
};

}  // namespace convene::detail
