#pragma once

#include <convene/detail/asio_guard.hpp>
// The rest come after it, since an old Asio lacks some of its headers.
#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include <asio/deferred.hpp>

#include <convene/detail/barrier_base.hpp>

namespace convene {
namespace detail {

std::shared_ptr<rounds> make_keyed_rounds(const asio::any_io_executor& executor, int parties);

/// Initiates `keyed_barrier::wait`. The compiled code sees the payload only as a type-erased `box`,
/// and each party copies the `T` out of that on its own executor.
template <class T>
class initiate_keyed_wait {
 public:
  using executor_type = asio::any_io_executor;
  using box = std::shared_ptr<const void>;

  explicit initiate_keyed_wait(initiation<rounds, arrival_call, box> arrival) noexcept
      : arrival_(std::move(arrival)) {}

  executor_type get_executor() const noexcept { return arrival_.get_executor(); }

  template <class Handler>
  void operator()(Handler handler, wait_limits limits, contribution brought) const {
    arrival_(interposed<Handler, unbox>{std::move(handler), {}}, std::move(limits),
             std::move(brought));
  }

 private:
  struct unbox {
    template <class Handler>
    void operator()(Handler handler, error outcome, box payload) {
      std::optional<T> value;
      try {
        if (payload) value.emplace(*static_cast<const T*>(payload.get()));
      } catch (...) {
        outcome = thrown_in("keyed_barrier: copying the payload", std::current_exception());
      }
      payload.reset();
      if (!value) value.emplace();
      std::move(handler)(std::move(outcome), std::move(*value));
    }
  };

  initiation<rounds, arrival_call, box> arrival_;
};

}  // namespace detail

/// A barrier for numbered parties, with a round for each key, in which one party brings a `T` for
/// all. Any number of rounds may be open, and a key can be used again as soon as its round is full.
template <class T>
  requires std::copy_constructible<T> && std::default_initializable<T>
class keyed_barrier : public detail::barrier_base {
 public:
  /// Throws `exception`: `invalid_argument` for fewer than 1 party, `limit_exceeded` past 4,096.
  explicit keyed_barrier(const executor_type& executor, int parties = 2)
      : barrier_base(detail::make_keyed_rounds(executor, parties)) {}

  /// Waits until every party, from 0 to `parties() - 1`, has come with `key`.
  ///
  /// - **Completion** is `void(error, T)`, on the handler's executor, never inside this call. Every
  ///   party gets a copy of the payload, made on its own executor.
  /// - **Errors** for every party of the round, even one that comes later: `mismatch` for two
  ///   payloads or none; `invalid_argument` if a party that is waiting comes again, which leaves
  ///   the key's order in doubt until `reset`. For this party alone: `invalid_argument` for a wrong
  ///   `party` or a copy that throws; `timed_out` after `opts.timeout`, which has no default, with
  ///   the missing parties as its `ranks()`. Also `aborted`.
  /// - **Cancellation** of any type gives `cancelled`. That, or a timeout, removes this party and
  ///   its payload, and leaves the others waiting. Once the round is full, it is too late.
  ///
  /// g++ 12 destroys an aggregate twice if it is made inside a `co_await` expression: if `T` is one
  /// that owns memory, give the payload a name first.
  template <detail::completion_token<T> Token = asio::deferred_t>
  auto wait(std::uint64_t key, int party, std::optional<T> payload, const options& opts = {},
            Token&& token = {}) const {
    detail::contribution brought(key, party);
    if (payload) brought.payload = std::make_shared<T>(std::move(*payload));
    return asio::async_initiate<Token, void(error, T)>(
        detail::initiate_keyed_wait<T>(arrival<std::shared_ptr<const void>>()), token,
        detail::wait_limits(opts), std::move(brought));
  }
  template <detail::completion_token<T> Token>
  auto wait(std::uint64_t key, int party, std::optional<T> payload, Token&& token) const {
    return wait(key, party, std::move(payload), options(), std::forward<Token>(token));
  }
};

}  // namespace convene
