#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include <asio/any_completion_handler.hpp>
#include <asio/any_io_executor.hpp>
#include <asio/async_result.hpp>
#include <asio/cancellation_signal.hpp>
#include <asio/deferred.hpp>

#include <convene/device.hpp>
#include <convene/error.hpp>

namespace convene::detail {

class pending_wait;

/// The state of an operation that was started with `eager`, which its handler, its `pending` and
/// the waits on it share. It is thread-safe.
class pending_state {
 public:
  explicit pending_state(asio::any_io_executor executor) noexcept
      : executor_(std::move(executor)) {}

  const asio::any_io_executor& executor() const noexcept { return executor_; }
  asio::cancellation_slot slot() noexcept { return signal_.slot(); }

  bool ready() const;
  error outcome() const;
  void cancel(asio::cancellation_type type);

  /// Cancels the operation, and returns only when the operation has released its buffers.
  void cancel_on_drop();
  bool dropped() const noexcept { return dropped_.load(); }

  /// Registers `wait` to be told when the operation ends. Returns false if it has already ended.
  bool add(std::shared_ptr<pending_wait> wait);

  /// As `add`, but for `pending::enqueued`: being on a GPU's queue counts as having ended.
  bool add_early(std::shared_ptr<pending_wait> wait);

  /// Called when the operation is on a GPU's queue. `order` makes a stream wait for it, or throws.
  void set_enqueued(std::function<void(cuda_stream)> order);

  /// Makes `consumer` wait for the operation, which is on a GPU's queue or has ended.
  error order_before(cuda_stream consumer) const;

  /// Called by the operation's handler. It completes the registered waits.
  void finish(error outcome);

  /// Called if the operation's handler is destroyed uncalled. The waits are not completed either.
  void drop() noexcept;

 private:
  std::vector<std::shared_ptr<pending_wait>> end(error outcome) noexcept;

  asio::any_io_executor executor_;
  mutable std::mutex mutex_;
  asio::cancellation_signal signal_;
  std::vector<std::shared_ptr<pending_wait>> waits_;
  error outcome_;
  bool ended_ = false;
  std::atomic<bool> dropped_{false};

  // A second mutex, since `cancel` may hold `mutex_` while it waits for `set_enqueued`'s thread.
  mutable std::mutex early_mutex_;
  std::vector<std::shared_ptr<pending_wait>> early_waits_;
  std::function<void(cuda_stream)> order_;
  bool past_enqueuing_ = false;  ///< The operation is on a GPU's queue, or has ended.
};

template <class Result>
struct pending_result : pending_state {
  using pending_state::pending_state;
  Result value{};
};

template <>
struct pending_result<void> : pending_state {
  using pending_state::pending_state;
};

/// The reference that a `pending` or a wait holds. Dropping the last claim cancels the operation;
/// the operation's own handler has an ordinary `shared_ptr`, which is not a claim.
using pending_claim = std::shared_ptr<pending_state>;

pending_claim make_claim(std::shared_ptr<pending_state> state);

/// Sleeps briefly after a failed allocation. Returns false instead after too many `tries`.
bool pause_for_memory(int tries) noexcept;

/// Calls `work`, retrying for about 100 ms while it throws `bad_alloc`. A wait uses this because it
/// should not fail while its operation still holds the buffers.
template <class Work>
auto retry_briefly(Work work) {
  for (int tries = 1;; ++tries) {
    try {
      return work();
    } catch (const std::bad_alloc&) {
      if (!pause_for_memory(tries)) throw;
    }
  }
}

/// The executor of the first operation, or the system's if there is none.
asio::any_io_executor executor_of(const std::vector<pending_claim>& claims);

/// Calls `handler` with the first error in `claims`, once all those operations have ended. If they
/// already have, the call is posted to `executor`. A `consumer` means `pending::enqueued`: there
/// is then one operation, which need only be on a GPU's queue.
void wait_for(std::vector<pending_claim> claims, const asio::any_io_executor& executor,
              std::optional<cuda_stream> consumer,
              asio::any_completion_handler<void(error)> handler);

/// The handler that the token `eager` gives to an operation.
template <class Result>
class eager_handler {
 public:
  using cancellation_slot_type = asio::cancellation_slot;

  explicit eager_handler(std::shared_ptr<pending_result<Result>> state) noexcept
      : state_(std::move(state)) {}
  eager_handler(eager_handler&&) noexcept = default;
  eager_handler& operator=(eager_handler&&) = delete;
  ~eager_handler() {
    if (state_) state_->drop();
  }

  cancellation_slot_type get_cancellation_slot() const noexcept {
    return state_ ? state_->slot() : cancellation_slot_type();
  }

  std::weak_ptr<pending_state> eager_state() const noexcept { return state_; }

  template <class... Value>
  void operator()(error outcome, Value&&... value) {
    const auto state = std::move(state_);
    ((state->value = std::forward<Value>(value)), ...);
    state->finish(std::move(outcome));
  }

 private:
  std::shared_ptr<pending_result<Result>> state_;
};

/// Initiates a wait for operations that each yield a `Result`. `Value` is one, or a vector of them.
template <class Result, class Value>
class initiate_wait {
 public:
  using executor_type = asio::any_io_executor;

  explicit initiate_wait(std::vector<pending_claim> claims,
                         std::optional<cuda_stream> consumer = {}) noexcept
      : claims_(std::move(claims)), consumer_(consumer) {}

  executor_type get_executor() const noexcept { return executor_of(claims_); }

  template <class Handler>
  void operator()(Handler&& handler) const {
    if constexpr (std::is_void_v<Result>) {
      // Prefer the handler's executor: nobody may be running the operations' own any more.
      executor_type executor = get_executor();
      const auto theirs = asio::get_associated_executor(handler, executor);
      if constexpr (std::is_constructible_v<executor_type, decltype(theirs)>) executor = theirs;
      using erased = asio::any_completion_handler<void(error)>;
      wait_for(retry_briefly([this] { return claims_; }), executor, consumer_,
               retry_briefly([&] { return erased(std::forward<Handler>(handler)); }));
    } else {
      const auto copy_claims = [this] { return claims_; };
      auto add_value = [claims = retry_briefly(copy_claims)](error outcome) {
        return asio::deferred_t::values(std::move(outcome), collect(claims));
      };
      asio::async_initiate<void(error)>(
          initiate_wait<void, void>(retry_briefly(copy_claims)),
          asio::deferred(std::move(add_value)))(std::forward<Handler>(handler));
    }
  }

 private:
  static Result take(const pending_claim& claim) {
    if (!claim) return Result();
    return std::exchange(static_cast<pending_result<Result>&>(*claim).value, Result());
  }

  static auto collect(const std::vector<pending_claim>& claims) {
    if constexpr (std::is_same_v<Value, Result>) {
      return take(claims.front());
    } else {
      Value values;
      retry_briefly([&] { values.reserve(claims.size()); });
      for (const pending_claim& claim : claims) values.push_back(take(claim));
      return values;
    }
  }

  std::vector<pending_claim> claims_;
  std::optional<cuda_stream> consumer_;
};

template <class Result, class Value, class Token>
auto async_wait(std::vector<pending_claim> claims, Token&& token) {
  if constexpr (std::is_void_v<Result>) {
    return asio::async_initiate<Token, void(error)>(initiate_wait<void, void>(std::move(claims)),
                                                    token);
  } else {
    return asio::async_initiate<Token, void(error, Value)>(
        initiate_wait<Result, Value>(std::move(claims)), token);
  }
}

}  // namespace convene::detail
