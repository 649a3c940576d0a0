// The engine's end after an exception, which is nearly always a failed allocation.
//
// The exception may have come from anywhere, and left the node or a job half changed. So nothing is
// repaired. The links are closed after one last frame, which peers take as the loss of this rank,
// and everything is destroyed by the lists that own it. None of this needs memory, and it frees
// much.

#include "comm/engine.hpp"
#include "core/failure.hpp"

namespace convene::comm {
namespace {

/// Whether another rank may have its result already, so that it must not be reported as failed.
bool has_taken_effect(const job& j) noexcept {
  if (j.task != nullptr) return j.task->past_recall;
  return j.point_to_point() && j.home == nullptr && !j.failure;
}

}  // namespace

void engine::fail(const error& cause) noexcept {
  if (!has_failed_.exchange(true, std::memory_order_relaxed)) {
    failure_ = cause;
    stage_ = stage::closed;
    unwatch_all();
    if (cause == errc::limit_exceeded) links_.write_last({.type = mesh::frame_type::exhausted});
    links_.clear();
    if (stepping_.later != nullptr) stepping_.later->destroy(pool_);
    stepping_ = {};
    if (backend_) recall_from_backend();
  }
  // The last excursion calls this again. Until then a user's function may be using its errand.
  if (excursions_ == 0) discard_jobs();
}

/// A collective that cannot even start has no place in the order, so no later one may run.
void engine::fail_at_start(detail::operation& op) noexcept {
  if (failure_ && op.args.kind == detail::op_kind::close) return conclude(op);
  fail(std::exchange(op.result, {}));
}

void engine::recall_from_backend() noexcept {
  core::retry_allocation([this] {
    for (const session& s : groups_) {
      if (gpu_ && s.attached) gpu_->abandon(s.id);
    }
    // All are cancelled before any is waited for, since one may be queued behind another.
    for (const bool wait : {false, true}) {
      for (job& j : all_jobs_) {
        if (!j.assigned || (j.home == nullptr && !j.failure)) continue;
        j.failure = failure_;
        backend_->recall(*j.assigned, wait);
      }
    }
  });
}

void engine::discard_jobs() noexcept {
  // Newest first, since a step uses what its errand keeps.
  while (!all_jobs_.empty()) {
    job& j = all_jobs_.back();
    if (j.ticket) j.ticket->target = nullptr;
    detail::operation* const succeeded =
        j.as_step == nullptr && has_taken_effect(j) ? &j.user : nullptr;
    if (j.task != nullptr) pool_.destroy(*j.task);
    pool_.destroy(j);
    if (succeeded != nullptr) conclude(*succeeded);
  }
  delivering_.clear();
  while (!groups_.empty()) discard(groups_.front());
  backend_.reset();
  node_.clear();
  pool_.trim();

  while (!operations_in_hand_.empty()) {
    detail::operation& op = operations_in_hand_.oldest();
    if (op.args.kind == detail::op_kind::failed) {
      result_of<error>(op) = failure_;
    } else {
      op.result = core::within(to_string(op.args.kind), failure_);
    }
    conclude(op);
  }
}

void engine::discard(session& s) noexcept {
  const std::shared_ptr<session> alive = std::move(s.self);
  while (!s.lanes.empty()) discard(s.lanes.front());
  mesh::unlink<in_family>(s);
  mesh::unlink<mesh::in_sweep>(s);
  s.closing = true;
  s.lane = nullptr;
  s.attached.reset();
  s.give_back_id();
}

}  // namespace convene::comm
