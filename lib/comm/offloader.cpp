#include "comm/offloader.hpp"

#include "comm/device_group.hpp"
#include "comm/engine.hpp"
#include "comm/validate.hpp"
#include "tensor/copies_2d.hpp"

namespace convene::comm {

void offloader::open(std::shared_ptr<backend> data_backend, std::function<void()> waker,
                     bool has_local_peers) {
  gpu_ = std::dynamic_pointer_cast<backends::device_backend>(data_backend);
  if (!gpu_) users_backend_ = data_backend->name();
  has_local_peers_ = has_local_peers;
  const std::uint64_t id = engine_.settings.id;
  dispatcher_ = std::make_unique<backends::dispatcher>(std::move(data_backend), engine_.protocol,
                                                       id, std::move(waker));
  world_ = dispatcher_->attach(id, *engine_.protocol.world().ranks);
}

std::shared_ptr<const backends::preparation> offloader::prepare(
    const comm_state& comm, detail::comm_call& call) const noexcept try {
  if (engine_.stopped() || engine_.is_inherited()) return nullptr;
  const mesh::signature sig = signature_of(call.args, comm.ranks->rank());
  // Other ranks may have passed `{}` to an empty operation, and so cannot know of any GPU.
  const bool empty = sig.count == 0 && sig.kind != detail::op_kind::all_to_all_v;
  if (empty || (sig.flags & mesh::signature::on_gpu) == 0) return nullptr;
  auto prepared = std::make_shared<backends::preparation>();
  prepared->layouts = call.args.extras->layouts;
  if (const auto link = call.eager(); link.is_last_step) prepared->pending = link.state;
  try {
    gpu_->prepare(call.args, comm.ranks->rank(), *prepared);
  } catch (const std::exception&) {
    prepared->failure = core::to_error(std::current_exception());
  }
  return prepared;
} catch (const std::bad_alloc&) {
  call.result = core::out_of_memory();
  return nullptr;
}

error offloader::check_on_gpu(const detail::strided_layout& layout, std::string_view name) const {
  if (!users_backend_) return kernels::check_2d_copies(layout, name);
  return core::failure(errc::unsupported,
                       "{} is strided and on a GPU, which the backend \"{}\" cannot be given; make "
                       "it contiguous first",
                       name, *users_backend_);
}

/// The ranks have already agreed on the group, so if the backend refuses it, the group is aborted.
void offloader::attach(comm_state& group) {
  if (!is_open()) return;
  try {
    group.backend_group = world_ ? std::move(world_) : dispatcher_->attach(group.id, *group.ranks);
  } catch (const exception& e) {
    engine_.protocol.failures.abort(*group.ctx, e.error());
  }
  if (!gpu_) return;
  group.gpus = std::make_unique<device_group>(engine_, group);
  // `connect` reports whatever keeps NCCL from initialising, so the world does not wait for a use.
  if (group.id == engine_.settings.id && !group.gpus->member_without_gpu())
    group.gpus->whole.start();
}

void offloader::begin(work& begun) {
  work_.push_back(begun);
  dispatcher_->begin(begun);
}

bool offloader::poll() {
  // Write first: the peers need this rank's timestamps, and the backend may be slow to start work.
  const bool wrote = engine_.links.write();
  const bool started = dispatcher_->start_agreed();
  abort_broken_groups();
  const bool found = dispatcher_->poll_device();
  return dispatcher_->collect_finished() || found || started || wrote;
}

/// A group is aborted even if this rank has nothing in flight on it, since NCCL's abort on one rank
/// may wait for the host's other ranks.
void offloader::abort_nccl_groups() {
  if (!engine_.protocol.failures.take_aborts()) return;
  for (const comm_state& group : engine_.comms.groups()) {
    if (group.backend_group && group.gpus && group.gpus->lane().root().health.aborted())
      gpu_->abort(group.id);
  }
}

void offloader::cancel_all() {
  if (!is_open()) return;
  dispatcher_->collect_finished();
  for (work& w : work_) {
    engine_.protocol.operations.fail(w.mesh_op, has_left(w.group.rank));
    dispatcher_->cancel_and_release(w, false);
  }
}

void offloader::fail_all(const error& cause) noexcept {
  core::retry_allocation([&] {
    for (const comm_state& group : engine_.comms.groups()) {
      if (gpu_ && group.backend_group) gpu_->abort(group.id);
    }
    // Cancel everything before waiting for anything, as in `cancel_all`.
    for (const bool wait : {false, true}) {
      for (work& w : work_) {
        if (w.mesh_op.ctx == nullptr && !w.mesh_op.failure) continue;
        w.mesh_op.failure = cause;
        dispatcher_->cancel_and_release(w, wait);
      }
    }
  });
}

}  // namespace convene::comm
