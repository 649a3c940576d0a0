// The engine's handling of the operations that a backend carries out.

#include <algorithm>
#include <thread>

#include "comm/engine.hpp"
#include "comm/validate.hpp"
#include "core/failure.hpp"

namespace convene::comm {
namespace {

// How long a dropped operation may hold its buffers, once its inputs are ready, before its group is
// aborted to get them back. That covers a healthy transfer of some GB.
constexpr auto grace_after_drop = std::chrono::milliseconds(200);
constexpr auto pause_after_drop = std::chrono::microseconds(50);

}  // namespace

/// On the initiating thread. Null if no data of the operation is on a GPU.
std::shared_ptr<const backends::preparation> engine::prepare_for_gpu(
    const session& s, detail::operation& op) const noexcept try {
  const mesh::signature sig = signature_of(op.args, s.ranks->rank());
  // Other ranks may have passed `{}` to an empty operation, and so cannot know of any GPU.
  const bool empty = sig.count == 0 && sig.kind != detail::op_kind::all_to_all_v;
  if (empty || (sig.flags & mesh::signature::on_gpu) == 0) return nullptr;
  auto prepared = std::make_shared<backends::preparation>();
  if (const detail::eager_link link = op.eager(); link.is_last_step) prepared->eager = link.state;
  try {
    gpu_->prepare(op.args, s.ranks->rank(), *prepared);
  } catch (const std::exception&) {
    prepared->refusal = core::to_error(std::current_exception());
  }
  return prepared;
} catch (const std::bad_alloc&) {
  op.result = core::out_of_memory();
  return nullptr;
}

/// For a job whose exchange has begun, and not failed.
void engine::delegate(job& j) {
  j.assigned = std::make_unique<backends::assignment>(j, j.user.args, pool_,
                                                      *j.owner.root().attached, j.owner.id);
  j.assigned->prepared = std::move(j.prepared);
  backend_->begin(*j.assigned);
}

/// Only the backend's `open` can fail a group that the ranks have agreed on.
void engine::attach_backend(session& s) {
  try {
    s.attached = backend_->attach(s.id, *s.ranks);
  } catch (const exception& e) {
    node_.abort(*s.lane, e.error());
  }
  if (gpu_) begin_gpu_setup(s);
}

bool engine::poll_backend() {
  // The peers need this rank's stamps, however long the backend takes to start.
  const bool wrote = links_.write();
  const bool started = backend_->start_agreed();
  abandon_broken_groups();
  const bool found = backend_->poll_device();
  return backend_->collect_finished() || found || started || wrote;
}

/// For a job whose exchange has ended. If it may not, it is made ready when it may.
bool engine::may_end(job& j) {
  if (backend_->recall(*j.assigned, false)) return true;
  drop_deadline(j);
  return false;
}

/// For a job whose `pending` has been dropped, and which has been cancelled. The thread is held,
/// but the engine goes on polling, so that none of this world's peers has to wait for it.
void engine::await_gpu(const cancel_ticket& ticket) {
  core::time_point abort_at = core::clock::now() + grace_after_drop;
  while (ticket.target != nullptr) {
    job& j = *ticket.target;
    const backends::hold held = hold_of(j);
    if (held == backends::hold::none) return;
    const core::time_point now = core::clock::now();
    // An abort cannot take a kernel from behind its producer.
    if (held == backends::hold::by_producer && abort_at != core::never)
      abort_at = now + grace_after_drop;
    if (now >= abort_at) {
      abort_at = core::never;
      hurry(j);
      halt(j, core::cancelled_by(j.rank()), force::interruption);
    }
    tick(now);
    if (!poll()) std::this_thread::sleep_for(pause_after_drop);
  }
}

backends::hold engine::hold_of(job& j) {
  if (j.task == nullptr) return j.assigned ? backend_->reclaim(*j.assigned) : backends::hold::none;
  backends::hold longest = backends::hold::none;
  for (const step& s : j.task->running_) longest = std::max(longest, hold_of(*s.running));
  return longest;
}

void engine::hurry(job& j) { gpu_->hurry(j.owner.root().id, !has_local_peers_); }

}  // namespace convene::comm
