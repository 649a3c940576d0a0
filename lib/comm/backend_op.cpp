#include "comm/backend_op.hpp"

namespace convene::comm {

void backend_op::start(const mesh::signature& signature) {
  if (is_collective(kind())) {
    if (begin_collective(signature)) hand_over();
  } else {
    begin_point_to_point(signature);
    if (!failure) hand_over();
  }
}

void backend_op::hand_over() {
  const backends::group_handle& group = *comm.root().backend_group;
  work_ = std::make_unique<offloader::work>(*this, call.args, engine.pool, group, comm.id);
  work_->prepared = std::move(prepared_);
  engine.offloader.begin(*work_);
  // A sender is not advanced before its receiver is ready, and the receiver needs it for the setup.
  if (kind() == detail::op_kind::send && ctx != nullptr) is_set_up();
}

void backend_op::advance() {
  if (ctx == nullptr) return end_once_released();
  if (!work_) {
    if (is_admitted()) hand_over();
  } else if (knows_peer() && is_set_up() &&
             (work_->prepared ? !work_->prepared->is_deferred : is_packed())) {
    engine.offloader.dispatcher().advance(*work_);
  }
}

void backend_op::fail(const error& cause, fail_mode mode) {
  if (mode == fail_mode::graceful && offload == offload_state::committed) return;
  if (!work_) return fail_in_protocol(cause);
  backends::dispatcher& dispatcher = engine.offloader.dispatcher();
  dispatcher.collect_finished();  // The operation may have just succeeded.
  if (mode == fail_mode::abort) dispatcher.fail_if_done(*work_, cause);
  protocol.operations.fail(*this, cause);
  engine.links.write();  // The backend may hold the buffers until the peers see the failure.
  if (mode == fail_mode::abort_and_wait) {
    dispatcher.cancel_and_release(*work_, true);
    dispatcher.collect_finished();
    while (!failure && !is_unpacked()) continue;
  }
  end_once_released();
}

/// Ends the operation, unless the backend still holds the buffers or the output has yet to be
/// unpacked. The operation then waits with no deadline, and is made runnable when it can go on.
void backend_op::end_once_released() {
  const bool is_released =
      !work_ || engine.offloader.dispatcher().cancel_and_release(*work_, false);
  if (is_released && (failure || is_unpacked())) return end();
  engine.operations.set_deadline(*this, core::never);
}

backends::buffer_use backend_op::try_release_buffers() {
  return work_ ? engine.offloader.dispatcher().try_release_buffers(*work_)
               : backends::buffer_use::none;
}

std::vector<int> backend_op::waiting_for() {
  return work_ && work_->awaits_done() ? work_->not_done() : data_op::waiting_for();
}

std::string_view backend_op::obstacle() const {
  if (!work_ || !data_op::obstacle().empty()) return data_op::obstacle();
  return work_->completion ? "in the backend" : "behind another operation for the backend";
}

}  // namespace convene::comm
