#pragma once

#include <convene/detail/asio_guard.hpp>
// The rest come after it, since an old Asio lacks some of its headers.
#include <memory>
#include <utility>
#include <vector>

#include <asio/async_result.hpp>
#include <asio/deferred.hpp>
#include <asio/system_executor.hpp>

#include <convene/detail/pending_state.hpp>
#include <convene/error.hpp>

namespace convene {

/// The type of `eager`.
struct eager_t {};

/// A completion token that starts the operation now and returns a `pending` to wait on later.
inline constexpr eager_t eager;

template <class Result = void>
class pending;

namespace detail {

/// Gives `wait_all` and the token `eager` access to a `pending`'s claim.
struct pending_access {
  template <class Result>
  static const pending_claim& claim(const pending<Result>& operation) noexcept {
    return operation.claim_;
  }

  template <class Result, class Initiation, class... Args>
  static pending<Result> start(Initiation&& initiation, Args&&... args) {
    pending<Result> operation;
    const auto state = retry_briefly([&] {
      auto made = std::make_shared<pending_result<Result>>(
          asio::get_associated_executor(initiation, asio::system_executor()));
      operation.claim_ = make_claim(made);
      return made;
    });
    std::forward<Initiation>(initiation)(eager_handler<Result>(state), std::forward<Args>(args)...);
    return operation;
  }
};

}  // namespace detail

/// An operation that was started with `eager`. It can be moved but not copied.
///
/// Destroying it while nobody waits cancels the operation, which has let go of its buffers when the
/// destructor returns: declare it after them. If another thread is driving the communicator at that
/// moment, the destructor waits for that thread's current step; and it waits for a `backend` that
/// has the operation to cancel it. Device tensors that were allocated on the operation's own stream
/// are given back in the order of that stream instead, and then the destructor does not wait.
template <class Result>
class [[nodiscard]] pending {
 public:
  using result_type = Result;

  /// An empty one, as after a move. Waiting for it is `invalid_argument`.
  pending() noexcept = default;
  pending(pending&&) noexcept = default;
  pending& operator=(pending&&) noexcept = default;
  ~pending() = default;

  /// Whether it refers to an operation.
  explicit operator bool() const noexcept { return claim_ != nullptr; }

  /// Whether the operation has ended.
  bool ready() const { return claim_ && claim_->ready(); }

  /// Waits for the operation to end.
  ///
  /// - **Completion** is the operation's own, `void(error)` or `void(error, Result)`. Waiting again
  ///   gives the same error, but the result goes to the first wait only.
  /// - **Cancellation** cancels the operation. The wait completes once the buffers are free.
  template <class Token = asio::deferred_t>
  auto wait(Token&& token = {}) const {
    return detail::async_wait<Result, Result>(claims(), std::forward<Token>(token));
  }

  /// Makes `consumer` wait for an operation on device tensors, while the host does not.
  ///
  /// - **Completion** is `void(error)`, once the ranks have agreed and the operation is on the
  ///   GPU's queue. Work that is queued on `consumer` from then on runs after it. For any other
  ///   operation, a composed one included, it completes when that ends.
  /// - **Buffers** are still the operation's, except for such work. If the operation fails later,
  ///   that work runs all the same, on bad data: trust its results only once `wait` has succeeded.
  /// - **Errors** are the operation's, if it has failed by then. `cudaStreamPerThread`, or a stream
  ///   that is being captured, is `invalid_argument` and leaves the operation alone.
  /// - **Cancellation** cancels the operation.
  template <class Token = asio::deferred_t>
  auto enqueued(cuda_stream consumer, Token&& token = {}) const {
    return asio::async_initiate<Token, void(error)>(
        detail::initiate_wait<void, void>(claims(), consumer), token);
  }

 private:
  friend struct detail::pending_access;

  std::vector<detail::pending_claim> claims() const {
    return detail::retry_briefly([this] { return std::vector{claim_}; });
  }

  detail::pending_claim claim_;
};

/// Waits for every one of `operations` to end, even after some have failed.
///
/// - **Completion** is `void(error)`, or `void(error, std::vector<Result>)`, with the error of the
///   first in the vector that failed.
/// - **Cancellation** cancels them all. The wait completes once all their buffers are free.
template <class Result, class Token = asio::deferred_t>
auto wait_all(const std::vector<pending<Result>>& operations, Token&& token = {}) {
  std::vector<detail::pending_claim> claims;
  detail::retry_briefly([&] { claims.reserve(operations.size()); });
  for (const auto& operation : operations) {
    claims.push_back(detail::pending_access::claim(operation));
  }
  return detail::async_wait<Result, std::vector<Result>>(std::move(claims),
                                                         std::forward<Token>(token));
}

}  // namespace convene

template <class... Result>
  requires(sizeof...(Result) <= 1)
class asio::async_result<convene::eager_t, void(convene::error, Result...)> {
 public:
  using return_type = convene::pending<Result...>;

  template <class Initiation, class... Args>
  static return_type initiate(Initiation&& initiation, convene::eager_t /*token*/, Args&&... args) {
    return convene::detail::pending_access::start<typename return_type::result_type>(
        std::forward<Initiation>(initiation), std::forward<Args>(args)...);
  }
};
