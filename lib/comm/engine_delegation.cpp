// The engine's handling of the operations that a backend carries out.

#include "comm/engine.hpp"
#include "comm/validate.hpp"
#include "core/failure.hpp"

namespace convene::comm {

/// On the initiating thread. Null if no data of the operation is on a GPU.
std::shared_ptr<const backends::preparation> engine::prepare_for_gpu(
    const session& s, const detail::operation& op) const {
  const mesh::signature sig = signature_of(op.args, s.ranks->rank());
  // Other ranks may have passed `{}` to an empty operation, and so cannot know of any GPU.
  const bool empty = sig.count == 0 && sig.kind != detail::op_kind::all_to_all_v;
  if (empty || (sig.flags & mesh::signature::on_gpu) == 0) return nullptr;
  auto prepared = std::make_shared<backends::preparation>();
  prepared->eager = op.eager_state();
  try {
    gpu_->prepare(op.args, s.ranks->rank(), *prepared);
  } catch (const std::exception&) {
    prepared->refusal = core::to_error(std::current_exception());
  }
  return prepared;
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

}  // namespace convene::comm
