#include "comm/gpu_setup.hpp"

#include "comm/start.hpp"
#include "comm/validate.hpp"

namespace convene::comm {

gpu_setup::step::step(gpu_setup& whole, purpose what) noexcept
    : internal_call(detail::op_args(
          what == purpose::data ? detail::op_kind::broadcast : detail::op_kind::barrier, {},
          whole.key_, 0, {.timeout = whole.engine_.settings.setup_timeout})),
      is_for(what),
      whole_(whole) {}

gpu_setup::gpu_setup(engine& owner, comm_state& group) noexcept
    : engine_(owner),
      group_(group),
      steps_{{{*this, purpose::unique_id}, {*this, purpose::data}, {*this, purpose::init_rank}}} {}

void gpu_setup::start() {
  int earlier = 0;
  for (step& s : steps_) {
    data_path path{.via_backend = s.is_for != purpose::data, .setup_steps = earlier++};
    if (path.via_backend) path.prepared = std::make_shared<backends::preparation>(s.is_for);
    start_data_op({engine_, group_, s, nullptr, &s}, signature_of(s.args, group_.ranks->rank()),
                  std::move(path));
  }
}

void gpu_setup::end_step(const error& outcome) {
  if (!outcome) group_.gpus_ready = ++steps_done_ == steps;
  if (outcome && !failure_) {
    failure_ = outcome;
    if (!group_.ctx->failure()) engine_.protocol.abort(*group_.ctx, outcome);
  }
  for (; !waiting_.empty(); waiting_.pop_front()) engine_.protocol.make_runnable(waiting_.front());
}

}  // namespace convene::comm
