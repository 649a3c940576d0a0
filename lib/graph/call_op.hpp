#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <asio/cancellation_signal.hpp>

#include <convene/detail/plan_calls.hpp>

#include "async/operation.hpp"

namespace convene::graphs {

class call_op;
class runner;

/// Tracks a write or a collective on the driver, which may be reading the input of an `execute` or
/// a view of it. The call does not complete until all its uses have ended.
struct input_use : core::hook<input_use> {
  /// Returns the slot to bind to the operation. `from` is null if the execution has no call here.
  asio::cancellation_slot begin(call_op* from) noexcept;

  /// Called when the operation has ended. This may complete the call, if it is decided.
  void end();

  call_op* owner = nullptr;
  asio::cancellation_signal cancellation;
};

/// The operation behind a user's `execute`, `serve` or `close`. It is *decided* once its outcome is
/// known, and completes when its input is also unused. It then deletes itself.
class call_op final : public async::operation, public core::hook<call_op> {
 public:
  using queue = core::list<call_op, call_op>;

  /// Lists the call in `owner.operations`, but puts it in none of the runner's queues.
  call_op(runner& owner, detail::plan_call& call, std::shared_ptr<detail::cancel_state>&& link);

  /// Sets the outcome, and removes the call from its queue. The call may be deleted on return.
  void decide(const error& outcome);
  static void decide_all(queue& calls, const error& outcome);

  /// Completes the call if it is decided, and its input is unused.
  void end_if_released();

  /// Completes the call even if its input is in use. `cause` applies only if it is undecided.
  void fail_now(const error& cause) noexcept;

  void cancel_uses();

  detail::plan_call& user;
  std::optional<std::uint64_t> execution;  ///< The number of its execution, once that has begun.
  core::list<input_use, input_use> input_uses;

 private:
  void cancel(async::cancel_reason reason) override;
  std::optional<operation_record> describe() const override;
  std::vector<int> waiting_for() override;

  error timeout_error();
  void end() noexcept;

  runner& runner_;
  const std::size_t bytes_;  // The input's size, saved because the execution moves the input away.
  bool decided_ = false;
};

}  // namespace convene::graphs
