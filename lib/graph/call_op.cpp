#include "graph/call_op.hpp"

#include "graph/runner.hpp"

namespace convene::graphs {
namespace {

std::chrono::nanoseconds timeout_of(const detail::plan_call& call, const comm::engine& engine) {
  if (call.opts.deadline) {
    return detail::limited_by(*call.opts.deadline, call.opts.timeout.value_or(forever),
                              core::clock::now());
  }
  const bool untimed = call.verb == detail::plan_verb::serve;
  return call.opts.timeout.value_or(untimed ? forever : engine.settings.timeout);
}

}  // namespace

asio::cancellation_slot input_use::begin(call_op* from) noexcept {
  owner = from;
  if (from == nullptr) return {};
  from->input_uses.push_back(*this);
  return cancellation.slot();
}

void input_use::end() {
  core::unlink<input_use>(*this);
  if (owner != nullptr) std::exchange(owner, nullptr)->end_if_released();
}

call_op::call_op(runner& owner, detail::plan_call& call,
                 std::shared_ptr<detail::cancel_state>&& link)
    : operation(timeout_of(call, owner.engine()), std::move(link)),
      user(call),
      runner_(owner),
      bytes_(call.input.size_bytes()) {
  owner.operations.add(*this, core::never);
  // A runner does not poll, so no time slice would set the deadline later.
  owner.operations.schedule_new(core::clock::now());
}

void call_op::decide(const error& outcome) {
  decided_ = true;
  core::unlink<call_op>(*this);
  if (outcome) user.result = core::within(to_string(user.verb), outcome);
  runner_.operations.set_deadline(*this, core::never);
  end_if_released();
}

void call_op::decide_all(queue& calls, const error& outcome) {
  while (!calls.empty()) calls.front().decide(outcome);
}

void call_op::end_if_released() {
  if (decided_ && input_uses.empty()) end();
}

void call_op::fail_now(const error& cause) noexcept {
  if (!decided_) user.result = core::within(to_string(user.verb), cause);
  end();
}

void call_op::end() noexcept {
  runner& owner = runner_;
  detail::plan_call& ended = user;
  delete this;
  owner.conclude(ended);
}

void call_op::cancel_uses() {
  for (input_use& use : input_uses) use.cancellation.emit(asio::cancellation_type::terminal);
}

void call_op::cancel(async::cancel_reason reason) {
  using enum async::cancel_reason;
  if (reason == stopped) {
    return fail_now(error(errc::closed, "its executor's context has been destroyed"));
  }
  if (!decided_) {
    runner_.fail_call(*this,
                      reason == timed_out ? timeout_error() : core::cancelled_by(runner_.rank()));
  } else if (reason == dropped) {
    cancel_uses();  // During a drop, this blocks until the operations have released the input.
  }
}

std::optional<operation_record> call_op::describe() const {
  return user.observed != nullptr ? user.observed->operation : runner_.describe(user.verb, bytes_);
}

std::vector<int> call_op::waiting_for() {
  return execution && !decided_ ? runner_.executions.missing_producers(*execution)
                                : std::vector<int>();
}

error call_op::timeout_error() {
  std::string message = fmt::format("rank {} {}", runner_.rank(), timeout_text());
  std::vector<int> ranks = waiting_for();
  if (execution) {
    message += ", waiting for the outputs of " + core::name_ranks(ranks);
  } else if (user.verb == detail::plan_verb::execute) {
    message += fmt::format(", waiting for its turn with {} in flight", runner_.executions.size());
  }
  return error(errc::timed_out, std::move(message), std::move(ranks));
}

}  // namespace convene::graphs
