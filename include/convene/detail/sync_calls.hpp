#pragma once

// The calls that the mutex, the condition and the barriers pass to the compiled code in `lib/sync`.

#include <convene/detail/asio_guard.hpp>
// The rest come after it, since an old Asio lacks some of its headers.
#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>

#include <asio/associator.hpp>

#include <convene/detail/initiation.hpp>
#include <convene/options.hpp>
#include <convene/tensor_view.hpp>

namespace convene::detail {

class mutex_state;      // What the handles of a mutex share.
class condition_state;  // What the handles of a condition share.
class rounds;           // What the handles of a barrier share.
struct lock_ownership;  // One guard's hold on a lock.
struct cancel_state;    // Lets a cancellation slot reach a call.

/// A call's timeout and cancellation state. All the waits for one predicate share the same limits.
struct wait_limits {
  explicit wait_limits(const options& opts) noexcept
      : timeout(opts.timeout.value_or(forever)),
        deadline(opts.deadline.value_or(std::chrono::steady_clock::time_point::max())) {}

  std::chrono::nanoseconds timeout;
  std::chrono::steady_clock::time_point deadline;  ///< `monitor::begin` shortens `timeout` to it.

  // Set by `monitor::begin`.
  bool begun = false;
  std::chrono::steady_clock::time_point began;
  std::shared_ptr<cancel_state> cancellation;
};

/// A call on a mutex, a condition or a barrier. On a mutex it yields a `mutex::guard`.
class sync_call : public completion {
 public:
  wait_limits limits;

 protected:
  explicit sync_call(wait_limits&& given) noexcept : limits(std::move(given)) {}
  ~sync_call() = default;
};

/// A wait for a predicate is a chain of plain waits. This is a wait's place in that chain.
enum class wait_step {
  first_test,  ///< Keeps the lock and completes at once, so that the predicate is tested first.
  first_wait,  ///< The first real wait. A wait with no predicate is also this.
  next_wait,   ///< Any later wait, which follows a notification.
};

class wait_call : public sync_call {
 public:
  std::shared_ptr<lock_ownership> held;
  std::shared_ptr<condition_state> condition;
  wait_step step;

 protected:
  wait_call(wait_limits&& given, std::shared_ptr<lock_ownership>&& hold, wait_step now) noexcept
      : sync_call(std::move(given)), held(std::move(hold)), step(now) {}
  ~wait_call() = default;
};

/// What a party brings to a barrier.
struct contribution {
  contribution() noexcept = default;
  contribution(std::uint64_t round, int number) noexcept : key(round), party(number) {}

  std::uint64_t key = 0;
  int party = 0;
  std::shared_ptr<const void> payload;  ///< Only for a `keyed_barrier`.
  const_tensor_view input;              ///< Only for a `reduce_barrier`, as is `op`.
  reduce_op op = reduce_op::sum;
};

/// A wait at a barrier. It yields an index, a payload or a tensor, by the kind of barrier.
class arrival_call : public sync_call {
 public:
  contribution brought;

 protected:
  explicit arrival_call(wait_limits&& given) noexcept : sync_call(std::move(given)) {}
  arrival_call(wait_limits&& given, contribution&& c) noexcept
      : sync_call(std::move(given)), brought(std::move(c)) {}
  ~arrival_call() = default;
};

const asio::any_io_executor& executor_of(const mutex_state& target) noexcept;
const asio::any_io_executor& executor_of(const condition_state& target) noexcept;
const asio::any_io_executor& executor_of(const rounds& target) noexcept;

// Each takes ownership of `call`. Any thread may call them.
void start(mutex_state& target, sync_call& call, const asio::cancellation_slot& slot);
void start(condition_state& target, wait_call& call, const asio::cancellation_slot& slot);
void start(rounds& target, arrival_call& call, const asio::cancellation_slot& slot);

/// Starts the timeout and connects `slot`, unless that has been done for these `limits`.
void begin(condition_state& target, wait_limits& limits,
           const std::shared_ptr<lock_ownership>& held, const asio::cancellation_slot& slot);

/// Returns a lock that keeps other threads from releasing the guard, as while a predicate runs. The
/// result is unlocked if the guard has already been released.
std::unique_lock<std::recursive_mutex> pin(lock_ownership& held);

/// Converts an exception that the user's code has thrown inside `operation` to an error.
error thrown_in(std::string_view operation, const std::exception_ptr& thrown);

/// A handler that calls `step(handler, results...)`, and has `handler`'s executor, slot and
/// allocator.
template <class Handler, class Step>
struct interposed {
  template <class... Results>
  void operator()(Results&&... results) {
    std::move(step)(std::move(handler), std::forward<Results>(results)...);
  }

  Handler handler;
  Step step;
};

}  // namespace convene::detail

template <template <class, class> class Associator, class Handler, class Step, class Default>
struct asio::associator<Associator, convene::detail::interposed<Handler, Step>, Default>
    : Associator<Handler, Default> {
  static auto get(const convene::detail::interposed<Handler, Step>& h) noexcept {
    return Associator<Handler, Default>::get(h.handler);
  }
  static auto get(const convene::detail::interposed<Handler, Step>& h,
                  const Default& fallback) noexcept {
    return Associator<Handler, Default>::get(h.handler, fallback);
  }
};
