// The public functions of a turn, and the starts of its two operations.

#include "core/failure.hpp"
#include "queue/turn_state.hpp"

namespace convene {
namespace {

using detail::op_kind;

/// Calls `work` with the turn's state, and puts the function's `name` in any error.
template <class Work>
auto with_turn(const std::shared_ptr<detail::turn_state>& state, std::string_view name, Work work) {
  if (!state) detail::throw_empty_turn(name);
  try {
    return work(*state);
  } catch (const exception& e) {
    throw exception(core::within(name, e.error()));
  }
}

void make_call(const std::shared_ptr<detail::turn_state>& state, const detail::op_args& args) {
  with_turn(state, to_string(args.kind), [&](detail::turn_state& own) { own.calls.call(args); });
}

}  // namespace

turn::~turn() {
  if (state_) state_->drop();
}

cuda_stream turn::stream() const noexcept { return state_ ? state_->launcher->stream : nullptr; }

void turn::all_reduce(const_tensor_view in, tensor_view out, reduce_op op) {
  make_call(state_, {op_kind::all_reduce, in, out, 0, {.op = op}});
}

void turn::reduce(const_tensor_view in, tensor_view out, int root, reduce_op op) {
  make_call(state_, {op_kind::reduce, in, out, root, {.op = op}});
}

void turn::reduce_scatter(const_tensor_view in, tensor_view out, reduce_op op) {
  make_call(state_, {op_kind::reduce_scatter, in, out, 0, {.op = op}});
}

void turn::broadcast(tensor_view data, int root) {
  make_call(state_, {op_kind::broadcast, {}, data, root, {}});
}

void turn::all_gather(const_tensor_view in, tensor_view out) {
  make_call(state_, {op_kind::all_gather, in, out, 0, {}});
}

void turn::all_to_all(const_tensor_view in, tensor_view out) {
  make_call(state_, {op_kind::all_to_all, in, out, 0, {}});
}

void turn::send(const_tensor_view data, int peer) {
  make_call(state_, {op_kind::send, data, {}, peer, {}});
}

void turn::recv(tensor_view data, int peer) {
  make_call(state_, {op_kind::recv, {}, data, peer, {}});
}

void turn::send_recv(const batch& transfers) {
  with_turn(state_, "send_recv", [&](detail::turn_state& own) { own.calls.send_recv(transfers); });
}

void turn::launch(cuda_graph_exec graph, const recording& calls) {
  with_turn(state_, "launch", [&](detail::turn_state& own) { own.launch(graph, calls); });
}

recording turn::begin_recording() {
  return with_turn(state_, "record", [](detail::turn_state& own) { return own.begin_recording(); });
}

void turn::end_recording() noexcept {
  if (state_) state_->calls.end_recording();
}

namespace detail {

void throw_empty_turn(std::string_view operation) {
  core::raise(errc::invalid_argument, "{}: the {} is empty", operation,
              operation == "take_turn" ? "queue" : "turn");
}

const asio::any_io_executor& executor_of(const queue_state& target) noexcept {
  return target.engine().executor();
}

const asio::any_io_executor& executor_of(const turn_state& target) noexcept {
  return executor_of(*target.queue);
}

void run_out_of_memory(queue_state& target) noexcept { target.engine().run_out_of_memory(); }
void run_out_of_memory(turn_state& target) noexcept { run_out_of_memory(*target.queue); }

void start(queue_state& target, take_turn_call& call, const asio::cancellation_slot& slot) {
  std::shared_ptr<turn_state> made;
  try {
    made = std::make_shared<turn_state>(target.shared_from_this(), call.given);
  } catch (const std::bad_alloc&) {
    call.result = core::out_of_memory();  // The engine then fails the call instead of beginning it.
    return target.engine().start(target.comm(), call, slot, [](comm::op_start&& /*never*/) {});
  }
  made->take(call, slot);
}

void start(turn_state& target, comm_call& call, const asio::cancellation_slot& slot) {
  target.finish(call, slot);
}

}  // namespace detail
}  // namespace convene
