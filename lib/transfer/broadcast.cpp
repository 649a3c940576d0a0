// `broadcast_bundle` is the protocol of offer_protocol.hpp from one rank to all: the root
// broadcasts its manifest, the others accept by joining a barrier, and each chunk is a broadcast.

#include "comm/comm_handle.hpp"
#include "transfer/access.hpp"
#include "transfer/collectives.hpp"
#include "transfer/offer_protocol.hpp"
#include "transfer/prologue.hpp"
#include "transfer/receive_buffers.hpp"

namespace convene::transfer {
namespace {

/// A broadcast delivers even the tensors that this rank does not want. So this gives `all` a buffer
/// for every offered tensor: those of `buffers`, and new ones for the rest.
task fill_gaps(composed_op& op, const manifest& offered, const intake& terms,
               const receive_buffers& buffers, receive_buffers& all) {
  const auto cap = access::terms_of(terms).max_bytes;
  if (cap && offered.size_bytes() > *cap) {
    fail(op, errc::limit_exceeded, "all {} bytes of a broadcast arrive, but max_bytes is {}",
         offered.size_bytes(), *cap);
  }
  auto& unwanted = op.keep<manifest>();
  for (std::size_t i = 0; i < offered.size(); ++i) {
    if (!buffers.wanted.has(i))
      static_cast<void>(access::append(unwanted, offered.at(i), offered.on_gpu()));
    co_await op.yield_if_due(cost_per_tensor);
  }
  auto& rest = op.keep<receive_buffers>();
  rest.ready = buffers.ready;  // A later event on the same stream covers both sets of buffers.
  const auto& whatever =
      op.keep<intake>(intake::allocated().max_bytes(cap.value_or(intake::default_max_bytes)));
  co_await prepare_buffers(op, unwanted, whatever, rest);
  all.ready = rest.ready;
  all.tensors.reserve(offered.size());
  for (std::size_t i = 0, wanted = 0; i < offered.size(); ++i) {
    buffers.wanted.has(i) ? all.tensors.push_back(buffers.tensors, wanted++)
                          : all.tensors.push_back(rest.tensors, i - wanted);
    co_await op.yield_if_due(cost_per_tensor / 4);
  }
}

task receive_broadcast(composed_op& op, detail::transfer_call& call, manifest_head head, route way,
                       const readiness& targets) {
  if (const error fault = head.check()) fail(op, fault);
  require_within_cap(op, head.body_bytes(), call.given.terms);
  auto& offered = op.keep<manifest>();
  co_await receive_body(op, head, way, offered);
  auto& buffers = op.keep<receive_buffers>();
  buffers.ready = targets;
  co_await prepare_buffers(op, offered, call.given.terms, buffers);
  receive_buffers& all = buffers.wanted.has_all() ? buffers : op.keep<receive_buffers>();
  if (&all != &buffers) co_await fill_gaps(op, offered, call.given.terms, buffers, all);
  co_await run_barrier(op);
  co_await move_elements(op, all.tensors, way, all.ready);
  result_of<bundle>(call) = buffers.result(way.peer);
}

task run_broadcast(composed_op& op, detail::transfer_call& call, readiness ready) {
  const bundle& value = call.given.value;
  const route way{op_kind::broadcast, call.given.peer};
  auto& own = op.keep<prologue_args>();
  own.failure =
      way.peer >= 0 && way.peer < op.size ? ready.failure : no_such_rank(way.peer, op.size, "root");
  own.set_description(fmt::format("root {}\n", way.peer));
  own.head = manifest_head::of(value.manifest(), false);
  co_await run_prologue(op, own, way.peer);
  if (op.rank != way.peer) {
    co_await receive_broadcast(op, call, own.head, way, ready);
    co_return;
  }
  co_await send_body(op, value.manifest(), own.head, way);
  co_await run_barrier(op);
  co_await move_elements(op, access::buffers_of(value), way, ready);
  access::set_sender(result_of<bundle>(call) = value, op.rank);
}

}  // namespace

void start_broadcast(detail::comm_handle& comm, detail::transfer_call& call,
                     const asio::cancellation_slot& slot) {
  const detail::transfer_args& given = call.given;
  const readiness ready = given.peer == comm.state->ranks->rank()
                              ? prepare_tensors(*comm.engine, given.value, given.opts)
                              : prepare_tensors(*comm.engine, given.terms, given.opts);
  comm::start_composed(*comm.engine, *comm.state, call, slot,
                       [&call, ready](composed_op& op) { return run_broadcast(op, call, ready); });
}

}  // namespace convene::transfer
