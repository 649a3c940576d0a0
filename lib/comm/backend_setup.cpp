#include "comm/backend_setup.hpp"

#include "comm/start.hpp"
#include "comm/validate.hpp"

namespace convene::comm {

backend_setup::step::step(backend_setup& of, backends::setup_step what) noexcept
    : internal_call(detail::op_args(what.kind, {}, what.buffer, 0,
                                    {.timeout = of.engine_.settings.setup_timeout})),
      whole(of),
      given(std::move(what)) {}

void backend_setup::start(std::vector<backends::setup_step> steps) {
  for (backends::setup_step& given : steps) steps_.emplace_back(*this, std::move(given));
  int earlier = 0;
  for (step& s : steps_) {
    start_data_op({engine_, group_, s, nullptr, &s}, signature_of(s.args, group_.ranks->rank()),
                  {.via_backend = s.given.prepared != nullptr,
                   .prepared = s.given.prepared,
                   .setup_steps = earlier++});
  }
}

void backend_setup::end_step(const error& outcome) {
  if (!outcome) group_.gpus_ready = ++done_ == std::ssize(steps_);
  if (outcome && !failure_) {
    failure_ = outcome;
    if (!group_.ctx->health.failure()) engine_.protocol.failures.abort(*group_.ctx, outcome);
  }
  for (; !waiting_.empty(); waiting_.pop_front())
    engine_.protocol.operations.make_runnable(waiting_.front());
}

}  // namespace convene::comm
