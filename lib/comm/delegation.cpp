// The engine's handling of the operations that a backend carries out.

#include "comm/engine.hpp"

namespace convene::comm {

/// For a job whose exchange has begun, and not failed.
void engine::delegate(job& j) {
  j.assigned = std::make_unique<backends::assignment>(j, j.user.args, pool_,
                                                      *j.owner.root().attached, j.owner.id);
  backend_->begin(*j.assigned);
}

/// Only the backend's `open` can fail a group that the ranks have agreed on.
void engine::attach_backend(session& s) {
  try {
    s.attached = backend_->attach(s.id, *s.ranks);
  } catch (const exception& e) {
    node_.abort(*s.lane, e.error());
  }
}

bool engine::poll_backend() {
  // The peers need this rank's stamps, however long the backend takes to start.
  const bool wrote = links_.write();
  const bool started = backend_->start_agreed();
  return backend_->collect_finished() || started || wrote;
}

/// For a job whose exchange has ended. If it may not, it is made ready when it may.
bool engine::may_end(job& j) {
  if (backend_->recall(*j.assigned, false)) return true;
  mesh::unlink<in_unscheduled>(j);
  static_cast<core::sorted_hook&>(j).unlink();
  j.due = j.deadline = core::never;
  jobs_.insert(jobs_.end(), j);
  return false;
}

}  // namespace convene::comm
