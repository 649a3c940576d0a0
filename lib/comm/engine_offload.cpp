// How the engine runs the operations that a backend carries out.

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
    const comm_state& comm, detail::operation& op) const noexcept try {
  const mesh::signature sig = signature_of(op.args, comm.ranks->rank());
  // Other ranks may have passed `{}` to an empty operation, and so cannot know of any GPU.
  const bool empty = sig.count == 0 && sig.kind != detail::op_kind::all_to_all_v;
  if (empty || (sig.flags & mesh::signature::on_gpu) == 0) return nullptr;
  auto prepared = std::make_shared<backends::preparation>();
  if (const detail::eager_link link = op.eager(); link.is_last_step) prepared->pending = link.state;
  try {
    gpu_->prepare(op.args, comm.ranks->rank(), *prepared);
  } catch (const std::exception&) {
    prepared->failure = core::to_error(std::current_exception());
  }
  return prepared;
} catch (const std::bad_alloc&) {
  op.result = core::out_of_memory();
  return nullptr;
}

/// Hands to the backend an operation that has begun in the mesh, and not failed.
void engine::offload(op_state& state) {
  state.offloaded = std::make_unique<backends::offloaded_op>(
      state, state.user.args, pool_, *state.comm.root().backend_group, state.comm.id);
  state.offloaded->prepared = std::move(state.prepared);
  backend_->begin(*state.offloaded);
}

/// Only the backend's `open` can fail a group that the ranks have agreed on.
void engine::attach_backend(comm_state& comm) {
  try {
    comm.backend_group = backend_->attach(comm.id, *comm.ranks);
  } catch (const exception& e) {
    protocol_.abort(*comm.ctx, e.error());
  }
  if (gpu_) begin_gpu_setup(comm);
}

bool engine::poll_backend() {
  // The peers need this rank's timestamps, however long the backend takes to start.
  const bool wrote = links_.write();
  const bool started = backend_->start_agreed();
  abort_gpu_groups();
  const bool found = backend_->poll_device();
  return backend_->collect_finished() || found || started || wrote;
}

/// Whether the backend has released the buffers of an operation that has ended in the mesh. If not,
/// the operation is made runnable when it has.
bool engine::may_end(op_state& state) {
  if (backend_->cancel_and_release(*state.offloaded, false)) return true;
  drop_deadline(state);
  return false;
}

/// Blocks until the GPU is done with the buffers of a dropped and cancelled operation. The engine
/// goes on polling meanwhile, so that none of this world's peers has to wait for it.
void engine::await_gpu(const cancel_state& cancellation) {
  core::time_point abort_at = core::clock::now() + grace_after_drop;
  while (cancellation.target != nullptr) {
    op_state& state = *cancellation.target;
    const backends::buffer_use held = buffer_use_of(state);
    if (held == backends::buffer_use::none) return;
    const core::time_point now = core::clock::now();
    // An abort cannot stop a kernel that is still queued behind the user's work on its input.
    if (held == backends::buffer_use::by_producer && abort_at != core::never)
      abort_at = now + grace_after_drop;
    if (now >= abort_at) {
      abort_at = core::never;
      abort_blockers_later(state);
      cancel(state, core::cancelled_by(state.rank()), cancel_mode::abort);
    }
    tick(now);
    if (!poll()) std::this_thread::sleep_for(pause_after_drop);
  }
}

backends::buffer_use engine::buffer_use_of(op_state& state) {
  if (state.composed == nullptr)
    return state.offloaded ? backend_->try_release_buffers(*state.offloaded)
                           : backends::buffer_use::none;
  backends::buffer_use longest = backends::buffer_use::none;
  for (const sub_op& sub : state.composed->running_)
    longest = std::max(longest, buffer_use_of(*sub.running));
  return longest;
}

void engine::abort_blockers_later(op_state& state) {
  gpu_->abort_blockers_later(state.comm.root().id, !has_local_peers_);
}

}  // namespace convene::comm
