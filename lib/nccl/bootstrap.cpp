#include "nccl/bootstrap.hpp"

#include <cstring>

namespace convene::nccl {
namespace {

/// The values of `preparation::setup_action`. Both steps have the unique id as their output buffer.
enum bootstrap_action : std::uint8_t { load_and_make_id = 1, init_with_id };

}  // namespace

std::vector<backends::setup_step> bootstrap_steps() {
  using detail::op_kind;
  const tensor id(dtype::uint8, shape(sizeof(unique_id)));
  return {{op_kind::barrier, id, std::make_shared<backends::preparation>(load_and_make_id)},
          {op_kind::broadcast, id, nullptr},
          {op_kind::barrier, id, std::make_shared<backends::preparation>(init_with_id)}};
}

void begin_bootstrap_step(const task& step) {
  if (step.prepared.setup_action == load_and_make_id) return step.comm->load();
  unique_id id;
  std::memcpy(&id, step.op.out.data(), sizeof id);
  step.comm->init_rank(id);
}

bool poll_bootstrap_step(const task& step) {
  const communicator::stage reached = step.comm->current_stage();
  if (step.prepared.setup_action == init_with_id) return reached == communicator::stage::ready;
  if (reached != communicator::stage::loaded) return false;
  std::memcpy(step.op.out.data(), &step.comm->id, sizeof(unique_id));
  return true;
}

}  // namespace convene::nccl
