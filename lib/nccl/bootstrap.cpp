#include "nccl/bootstrap.hpp"

namespace convene::nccl {

using backends::device_action;

void begin_bootstrap_step(const task& step) {
  communicator& comm = *step.comm;
  if (step.prepared.action == device_action::load) return comm.load();
  if (step.prepared.action == device_action::destroy) return comm.allow_free();
  // A communicator of one rank keeps the id that it has made.
  comm.init_rank(step.prepared.id != nullptr ? unique_id{*step.prepared.id} : comm.id);
}

bool poll_bootstrap_step(const task& step) {
  using enum communicator::stage;
  const communicator::stage reached = step.comm->current_stage();
  if (step.prepared.action == device_action::init) return reached == ready;
  // A graph could keep the destroy waiting for good. Launching beside it is safe, since a world
  // with graphs has only one rank in this process.
  if (step.prepared.action == device_action::destroy)
    return reached == destroyed || step.comm->has_graphs();
  if (reached != loaded) return false;
  if (step.prepared.id != nullptr) *step.prepared.id = step.comm->id.bytes;
  return true;
}

}  // namespace convene::nccl
