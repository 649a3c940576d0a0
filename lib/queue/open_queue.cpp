// `open_queue`: the ranks tell each other their peers, split off a group for the queue, and wait
// for the setup of that group's NCCL communicator, which includes the warm-up.

#include "comm/device_group.hpp"
#include "nccl/backend.hpp"
#include "queue/queue_state.hpp"
#include "transfer/prologue.hpp"

namespace convene::queue {
namespace {

using comm::composed_op;
using detail::op_kind;

error check_arguments(const composed_op& op, const detail::queue_args& given) {
  if (!op.engine.offloader.has_gpu())
    return error(errc::unsupported, "a queue needs a GPU, but config::cuda_device is not set");
  if (const auto rank = op.comm.root().gpus->member_without_gpu())
    return core::failure(errc::unsupported, "a queue needs a GPU, but rank {} has none", *rank);
  for (const int peer : given.peers) {
    if (peer < 0 || peer >= op.size) return transfer::no_such_rank(peer, op.size, "peer");
  }
  return {};
}

/// Sets `plan.peers` to the ranks that this one has named, or that have named it.
composed_op::task find_peers(composed_op& op, std::span<const int> named,
                             nccl::warm_up_plan& plan) {
  const auto ranks = static_cast<std::size_t>(op.size);
  auto& ours = op.keep<std::vector<std::uint8_t>>(ranks);
  auto& theirs = op.keep<std::vector<std::uint8_t>>(ranks);
  for (const int peer : named) ours[static_cast<std::size_t>(peer)] = 1;
  co_await finish(op, op.start({op_kind::all_to_all, ours, theirs, 0, {}}, {.via_mesh = true}));
  for (std::size_t rank = 0; rank < ranks; ++rank)
    plan.peers.push_back(ours[rank] != 0 || theirs[rank] != 0 || std::cmp_equal(rank, op.rank));
}

composed_op::task run_open_queue(composed_op& op, detail::open_queue_call& call) {
  auto& own = op.keep<transfer::prologue_args>();
  own.set_description(fmt::format("max_bytes of {}\n", call.given.max_bytes));
  own.failure = check_arguments(op, call.given);
  own.mismatch_breaks = false;
  co_await transfer::run_prologue(op, own);
  nccl::warm_up_plan plan{.max_bytes = call.given.max_bytes, .peers = {}};
  co_await find_peers(op, call.given.peers, plan);

  detail::op_args splitting(op_kind::split, {}, {}, 0, {});
  comm::sub_op& split = op.start(std::move(splitting).with_color(0, op.rank), {.via_mesh = true});
  while (split.running != nullptr || split.result) co_await op.event();
  const auto& group = op.keep<communicator>(std::move(std::get<communicator>(split.values)));
  comm::comm_state& state = *detail::handle_of(group)->state;
  // Otherwise a setup that is stuck would go on holding up the GPU.
  op.on_outcome = [&op, &state](const error& failure) {
    if (failure) op.engine.comms.abort(state, failure);
  };

  auto warmed = nccl::make_queue(op.engine.offloader.gpu(), state.id, plan);
  state.gpus->whole.start();
  co_await finish(op, op.start({op_kind::barrier, {}, {}, 0, {}},
                               {.via_mesh = true, .awaiting_setup_of = &state}));
  // Otherwise a rank could use and break the queue while another was still in the barrier above.
  co_await finish(op, op.start({op_kind::barrier, {}, {}, 0, {}}, {.via_mesh = true}));
  detail::result_of<device_queue>(call) =
      std::make_shared<detail::queue_state>(group, std::move(warmed), std::move(plan))
          ->make_handle();
}

}  // namespace
}  // namespace convene::queue

namespace convene {

void detail::start(comm_handle& target, open_queue_call& call,
                   const asio::cancellation_slot& slot) {
  comm::start_composed(*target.engine, *target.state, call, slot,
                       [&call](comm::composed_op& op) { return queue::run_open_queue(op, call); });
}

const communicator& device_queue::group() const noexcept {
  static const communicator none;
  return state_ ? state_->group : none;
}

}  // namespace convene
