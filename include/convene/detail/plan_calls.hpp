#pragma once

// The calls that `compile` and a `plan` pass to the compiled library.

#include <cstdint>
#include <string_view>
#include <utility>

#include <convene/detail/transfer_calls.hpp>
#include <convene/graph.hpp>

namespace convene::detail {

/// The state that the handles of one plan share.
class plan_handle;

class compile_call : public comm_call {
 public:
  graph source;

 protected:
  compile_call(graph&& given, int driver, const options& opts) noexcept
      : comm_call(op_args(op_kind::compile, {}, {}, driver, opts)), source(std::move(given)) {}
  ~compile_call() = default;
};

enum class plan_verb : std::uint8_t { execute, serve, close };

std::string_view to_string(plan_verb verb) noexcept;

class plan_call : public completion {
 public:
  const plan_verb verb;
  const options opts;
  tensor input;

 protected:
  plan_call(plan_verb what, const options& settings, tensor&& given) noexcept
      : verb(what), opts(settings), input(std::move(given)) {}
  ~plan_call() = default;
};

const asio::any_io_executor& executor_of(const plan_handle& target) noexcept;
void run_out_of_memory(plan_handle& target) noexcept;

// Each takes ownership of `call`. Any thread may call them.
void start(comm_handle& target, compile_call& call, const asio::cancellation_slot& slot);
void start(plan_handle& target, plan_call& call, const asio::cancellation_slot& slot);

[[noreturn]] void throw_empty_plan(plan_verb verb);

}  // namespace convene::detail
