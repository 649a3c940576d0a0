// How the engine fails after an exception, which is nearly always a failed allocation.
//
// The exception may have come from anywhere, and left the protocol or an operation half changed. So
// nothing is repaired. The links are closed after one last frame, which peers take as the loss of
// this rank, and everything is destroyed by the lists that own it. None of this needs memory, and
// it frees much.

#include "comm/engine.hpp"
#include "core/failure.hpp"

namespace convene::comm {
namespace {

/// Whether another rank may have its result already, so that it must not be reported as failed.
bool has_taken_effect(const op_state& state) noexcept {
  if (state.composed != nullptr) return state.composed->irrevocable;
  return state.point_to_point() && state.ctx == nullptr && !state.failure;
}

}  // namespace

void engine::fail(const error& cause) noexcept {
  if (!has_failed_.exchange(true, std::memory_order_relaxed)) {
    failure_ = cause;
    stage_ = stage::closed;
    unwatch_all();
    if (cause == errc::limit_exceeded) links_.write_last({.type = mesh::frame_type::out_of_memory});
    links_.clear();
    if (fast_op_.composed != nullptr) fast_op_.composed->destroy(pool_);
    fast_op_ = {};
    if (backend_) cancel_offloaded();
  }
  // The last upcall calls this again. Until then a user's function may be using its operation.
  if (upcalls_ == 0) discard_ops();
}

/// A collective that cannot even start takes no sequence number, so no later one may run.
void engine::fail_at_start(detail::operation& op) noexcept {
  if (failure_ && op.args.kind == detail::op_kind::close) return conclude(op);
  fail(std::exchange(op.result, {}));
}

void engine::cancel_offloaded() noexcept {
  core::retry_allocation([this] {
    for (const comm_state& comm : groups_) {
      if (gpu_ && comm.backend_group) gpu_->abort(comm.id);
    }
    // All are cancelled before any is waited for, since one may be queued behind another.
    for (const bool wait : {false, true}) {
      for (op_state& state : states_) {
        if (!state.offloaded || (state.ctx == nullptr && !state.failure)) continue;
        state.failure = failure_;
        backend_->cancel_and_release(*state.offloaded, wait);
      }
    }
  });
}

void engine::discard_ops() noexcept {
  // Newest first, since a sub-operation uses what its parent keeps.
  while (!states_.empty()) {
    op_state& state = states_.back();
    if (state.cancellation) state.cancellation->target = nullptr;
    detail::operation* const succeeded =
        state.as_sub_op == nullptr && has_taken_effect(state) ? &state.user : nullptr;
    if (state.composed != nullptr) pool_.destroy(*state.composed);
    pool_.destroy(state);
    if (succeeded != nullptr) conclude(*succeeded);
  }
  delivering_.clear();
  while (!groups_.empty()) discard(groups_.front());
  backend_.reset();
  protocol_.clear();
  pool_.trim();

  while (!user_ops_.empty()) {
    detail::operation& op = user_ops_.oldest();
    if (op.args.kind == detail::op_kind::failed) {
      result_of<error>(op) = failure_;
    } else {
      op.result = core::within(to_string(op.args.kind), failure_);
    }
    conclude(op);
  }
}

void engine::discard(comm_state& comm) noexcept {
  const std::shared_ptr<comm_state> alive = std::move(comm.self);
  while (!comm.lanes.empty()) discard(comm.lanes.front());
  mesh::unlink<in_tree>(comm);
  mesh::unlink<mesh::in_sweep>(comm);
  comm.closing = true;
  comm.ctx = nullptr;
  comm.backend_group.reset();
  comm.release_id();
}

}  // namespace convene::comm
