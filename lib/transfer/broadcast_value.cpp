// `broadcast_value`: the ranks compare their types, and the root then broadcasts the length, unless
// the type fixes it, and the bytes. Both go over the mesh, since they are never on a GPU.

#include <convene/broadcast_value.hpp>

#include "comm/comm_handle.hpp"
#include "tensor/kernels.hpp"
#include "transfer/prologue.hpp"

namespace convene::transfer {
namespace {

using detail::value_call;
using detail::value_kind;

std::string name_type(const value_call& call) {
  if (call.sort == value_kind::string) return "a string";
  if (call.sort == value_kind::fixed) return fmt::format("a value of {} bytes", call.element_bytes);
  return fmt::format("a vector of {}-byte elements", call.element_bytes);
}

task broadcast_bytes(composed_op& op, const void* data, std::size_t size, int root) {
  if (size == 0) co_return;
  co_await finish(
      op, op.start({op_kind::broadcast, {}, bytes_at(data, size), root, {}}, {.via_mesh = true}));
}

/// Grows the value in upcalls: they may run the user's constructors, and a failed allocation in one
/// fails only this operation. Each adds a slice, so that filling the memory leaves the loop free.
task make_room(composed_op& op, value_call& call, std::size_t length) {
  if (length > shape::max_elements / call.element_bytes) {
    fail(op, errc::limit_exceeded, "the root's value has {} elements, which no memory can hold",
         length);
  }
  call.known_bytes = length * call.element_bytes;
  static_assert(kernels::slice_bytes >= detail::max_fixed_value_bytes);
  const std::function<void()> grow = [&] {
    call.grow(length, kernels::slice_bytes / call.element_bytes);
  };
  while (call.contents().size() < call.known_bytes)
    co_await op.upcall("allocating the value", grow);
}

task run_broadcast_value(composed_op& op, value_call& call) {
  const int root = call.args.peer;
  auto& own = op.keep<prologue_args>();
  if (root < 0 || root >= op.size) own.failure = no_such_rank(root, op.size, "root");
  own.set_description(fmt::format("root {}\n{}\n", root, name_type(call)));
  co_await run_prologue(op, own);
  if (call.sort != value_kind::fixed) {
    auto& length = op.keep<std::uint64_t>(call.known_bytes / call.element_bytes);
    co_await broadcast_bytes(op, &length, sizeof length, root);
    co_await make_room(op, call, length);
  }
  co_await broadcast_bytes(op, call.contents().data(), call.known_bytes, root);
  call.deliver();
}

}  // namespace
}  // namespace convene::transfer

void convene::detail::start(comm_handle& target, value_call& call,
                            const asio::cancellation_slot& slot) {
  if (call.args.peer != target.state->ranks->rank()) call.clear();
  call.known_bytes = call.contents().size();
  comm::start_composed(*target.engine, *target.state, call, slot, [&call](comm::composed_op& op) {
    return transfer::run_broadcast_value(op, call);
  });
}
