// A batch of sends and receives. The ranks compare their batches, and then move the host's tensors
// on the private lane, and the GPU's in one launch.

#include <algorithm>
#include <ranges>

#include <convene/send_recv.hpp>

#include "comm/comm_handle.hpp"
#include "comm/compare_calls.hpp"
#include "comm/validate.hpp"
#include "transfer/devices.hpp"

namespace convene::transfer {
namespace {

/// What the initiating thread hands to the composed operation.
struct checked_batch {
  comm::call_log log;
  std::vector<batch::entry> for_nccl;
  readiness ready;  // Its `failure` is the batch's.
};

checked_batch check_batch(const detail::comm_handle& comm, const detail::send_recv_call& call) try {
  const comm::engine& engine = *comm.engine;
  const auto& ranks = *comm.state->ranks;
  if (const error e = comm::validate(call.transfers, ranks.size())) throw exception(e);
  checked_batch checked;
  std::vector<const_strided_view> on_gpu;
  for (const batch::entry& each : call.transfers.entries()) {
    checked.log.add(each);
    if (each.where.is_host() || each.count == 0) continue;
    on_gpu.emplace_back(each.view());
    if (each.layout != nullptr) {
      if (const error e = engine.offloader.check_on_gpu(*each.layout, "an entry of the batch"))
        throw exception(e);
    }
    if (engine.offloader.has_gpu()) checked.for_nccl.push_back(each);
  }
  checked.ready = prepare_tensors(engine, on_gpu, call.args.opts);
  return checked;
} catch (const std::exception&) {
  checked_batch failed;
  failed.ready.failure = core::to_error(std::current_exception());
  return failed;
}

task run_send_recv(composed_op& op, const batch& transfers, checked_batch& own) {
  op.open_private_lane();
  auto& compared = op.keep<comm::comparison>();
  compared.is_prologue = true;
  compared.failure = own.ready.failure;
  co_await comm::compare_calls(op, own.log, compared);
  if (compared.mismatch) throw exception(compared.mismatch);

  std::vector<comm::sub_op*> sub_ops;
  if (compared.uses_gpus && !op.engine.offloader.users_backend()) {
    if (!op.engine.offloader.has_gpu())
      fail(op, errc::unsupported, "a batch has device tensors, but config::cuda_device is not set");
    sub_ops.push_back(
        &op.start_batch(std::move(own.for_nccl), own.ready.recorded, own.ready.after));
  }
  for (const batch::entry& each : transfers.entries()) {
    if (each.count == 0 || (each.where.is_cuda() && op.engine.offloader.has_gpu())) continue;
    const options opts{.stream = op.opts.stream, .after = op.opts.after};
    detail::op_args args = each.is_send
                               ? detail::op_args(op_kind::send, each.view(), {}, each.peer, opts)
                               : detail::op_args(op_kind::recv, {}, each.view(), each.peer, opts);
    borrow_layout(args, each.layout);
    sub_ops.push_back(&op.start(std::move(args), {.on_lane = true}));
    co_await op.yield_if_due(8 * cost_per_tensor);
  }
  for (comm::sub_op* sub : sub_ops) co_await finish(op, *sub);
}

}  // namespace
}  // namespace convene::transfer

void convene::detail::start(comm_handle& target, send_recv_call& call,
                            const asio::cancellation_slot& slot) {
  comm::start_composed(
      *target.engine, *target.state, call, slot,
      [&call, checked = transfer::check_batch(target, call)](comm::composed_op& op) mutable {
        return transfer::run_send_recv(op, call.transfers,
                                       op.keep<transfer::checked_batch>(std::move(checked)));
      });
}
