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

/// A write or a collective on the driver, which may be reading a call's input or a view of it.
struct input_use : core::hook<input_use> {
  /// Gives the operation's slot. `from` is null if the execution has no call here.
  asio::cancellation_slot begin(call_op* from) noexcept;

  /// The operation has ended. This may complete a call that is decided.
  void end();

  call_op* owner = nullptr;
  asio::cancellation_signal cancellation;
};

/// A user's `execute`, `serve` or `close`. It deletes itself when it completes.
class call_op final : public async::operation, public core::hook<call_op> {
 public:
  using queue = core::list<call_op, call_op>;

  /// The call is in no queue yet.
  call_op(runner& owner, detail::plan_call& call, std::shared_ptr<detail::cancel_state>&& link);

  /// Sets the outcome, and takes the call from its queue. It completes once its input is unused.
  void decide(const error& outcome);
  static void decide_all(queue& calls, const error& outcome);

  /// Completes the call if it is decided, and its input is unused.
  void end_if_released();

  /// Completes it now, even if its input is still in use.
  void fail_now(const error& cause) noexcept;

  void cancel_uses();

  detail::plan_call& user;
  std::optional<std::uint64_t> execution;  ///< Once it has been admitted.
  core::list<input_use, input_use> input_uses;

 private:
  void cancel(async::cancel_reason reason) override;
  std::optional<operation_record> describe() const override;
  std::vector<int> waiting_for() override;

  error timeout_error();
  void end() noexcept;

  runner& runner_;
  const std::size_t bytes_;  // Of its input, which its execution takes.
  bool decided_ = false;
};

}  // namespace convene::graphs
