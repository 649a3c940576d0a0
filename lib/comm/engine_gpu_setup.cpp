// How the engine initialises and aborts a group's NCCL communicator. The group's first operations
// may be started while the initialisation runs.

#include "comm/engine.hpp"
#include "comm/validate.hpp"

namespace convene::comm {
namespace {

using detail::op_kind;
using purpose = backends::preparation::purpose;

/// An operation that nobody waits for.
class setup_op final : public detail::operation {
 public:
  explicit setup_op(detail::op_args&& arguments) noexcept : operation(std::move(arguments)) {}

  void complete() override { delete this; }
  void destroy() noexcept override { delete this; }
};

}  // namespace

/// Starts three collectives, which take the group's first sequence numbers: make NCCL's unique id,
/// broadcast it, and initialise. Each waits for the one before.
void engine::begin_gpu_setup(comm_state& comm) {
  comm.setup = std::make_unique<gpu_setup>();
  linger_until_.reset();
  int step = 0;
  for (const purpose what : {purpose::unique_id, purpose::data, purpose::init_rank}) {
    const op_kind kind = what == purpose::data ? op_kind::broadcast : op_kind::barrier;
    auto& op = *new setup_op(
        detail::op_args(kind, {}, comm.setup->key, 0, {.timeout = settings_.setup_timeout}));
    op.args.internal = true;
    user_ops_.push(op);
    ++operations_;
    ++comm.operations;
    op_state& state = make_state(comm, op, nullptr);
    state.is_setup = true;
    state.setup_needed = step++;
    state.needs_backend = kind == op_kind::barrier;
    if (state.needs_backend) state.prepared = std::make_shared<backends::preparation>(what);
    begin_slow_path(state, signature_of(op.args, state.rank()), core::clock::now());
  }
}

/// Whether the operation may run. If not, it has failed, or is made runnable when the setup
/// advances.
bool engine::is_set_up_for(op_state& state) {
  gpu_setup& setup = *state.comm.root().setup;
  if (setup.steps_done >= state.setup_needed) return true;
  if (!setup.failure) {
    if (!mesh::is_linked<in_comm>(state)) setup.held.push_back(state);
    return false;
  }
  if (!state.needs_backend && !state.is_setup) return true;
  protocol_.fail(state, setup.failure);
  return false;
}

void engine::end_setup_step(op_state& state) {
  gpu_setup& setup = *state.comm.setup;
  if (!state.failure) state.comm.gpus_ready = ++setup.steps_done == gpu_setup::steps;
  if (state.failure && !setup.failure) {
    setup.failure = state.failure;
    if (!state.comm.ctx->failure()) protocol_.abort(*state.comm.ctx, state.failure);
  }
  for (; !setup.held.empty(); setup.held.pop_front()) protocol_.make_runnable(setup.held.front());
}

/// Includes groups with nothing in flight here: NCCL's abort may wait for the host's other ranks.
void engine::abort_gpu_groups() {
  if (!gpu_ || !protocol_.take_aborts()) return;
  for (const comm_state& comm : groups_) {
    if (comm.backend_group && comm.ctx != nullptr && comm.ctx->aborted) gpu_->abort(comm.id);
  }
}

}  // namespace convene::comm
