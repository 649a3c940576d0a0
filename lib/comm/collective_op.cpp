#include "comm/collective_op.hpp"

namespace convene::comm {

void collective_op::run() {
  if (!is_set_up() || !is_packed()) return;
  const bool may_use_rings = protocol.peers[ctx->ranks->next()].rings != nullptr;
  const bool has_started = may_use_rings &&
                           one_step_.plan(comm.facts, algorithm_args(), sig, rank) &&
                           protocol.one_steps.start(*this, one_step_);
  stage_ = stage::one_step;
  if (!has_started) start_coroutine();
}

void collective_op::start_coroutine() {
  stage_ = stage::coroutine;
  const detail::op_args& args = algorithm_args();
  exposes = cpu::exposure_for(args, rank);
  try {
    cpu_call_.emplace(protocol, *this, engine.pool, args, sig.element());
    algorithm_ = engine.algorithms.make(comm.facts, sig, *cpu_call_);
  } catch (const std::exception&) {
    return fail_with(std::current_exception());
  }
  algorithm_.start();
  if (algorithm_.done() && algorithm_.thrown()) return fail_with(algorithm_.thrown());
  protocol.sends.send_check(*this);
  if (algorithm_.done()) protocol.operations.make_runnable(*this);
}

void collective_op::advance() {
  if (ctx == nullptr) return end();
  switch (stage_) {
    case stage::waiting:
      if (is_admitted()) run();
      return;
    case stage::one_step:
      if (one_step_.state == cpu::one_step::phase::idle) return start_coroutine();
      if (one_step_.state == cpu::one_step::phase::posted) return;
      break;
    case stage::coroutine:
      cpu_call_->advance();
      if (!algorithm_.done()) return;
      if (algorithm_.thrown()) return fail_with(algorithm_.thrown());
      break;
  }
  if (failure || !checked() || !is_unpacked()) return;
  protocol.operations.finish(*this);
  end();
}

/// Fails the collective with the algorithm's exception. If that may have left the protocol
/// inconsistent, or a request dangling, it is rethrown instead, which fails the engine.
void collective_op::fail_with(const std::exception_ptr& thrown) {
  core::rethrow_if_out_of_memory(thrown);
  if (cpu_call_ && cpu_call_->has_dangling_request()) std::rethrow_exception(thrown);
  protocol.operations.fail(*this,
                           core::within(fmt::format("on rank {}", rank), core::to_error(thrown)));
}

}  // namespace convene::comm
