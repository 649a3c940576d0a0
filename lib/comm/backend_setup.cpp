#include "comm/backend_setup.hpp"

#include "comm/device_group.hpp"
#include "comm/start.hpp"
#include "comm/validate.hpp"

namespace convene::comm {
namespace {

using detail::op_kind;

// How long a teardown may wait for the other ranks' loops, and then hold up the GPU.
constexpr std::chrono::seconds teardown_timeout{5};

}  // namespace

backend_setup::backend_setup(device_group& owner, int other) noexcept
    : internal_call(detail::op_args(op_kind::barrier, {}, {}, 0, {})), peer(other), owner_(owner) {}

void backend_setup::start() {
  is_eager_ = true;
  run(stage::loading, owner_.lane());
}

void backend_setup::add_waiter() {
  ++waiters_;
  if (stage_ == stage::idle) run(stage::loading, owner_.lane());
}

void backend_setup::remove_waiter() {
  if (--waiters_ > 0 || stage_ != stage::loading || is_eager_) return;
  if (!is_under_way()) return cancel_step();
  // The step has a place in the GPU's order, which a stalled rank must not hold for good.
  set_deadline(core::after(core::clock::now(), owner_.engine.settings.setup_timeout));
}

void backend_setup::set_deadline(core::time_point when) {
  if (running != nullptr) owner_.engine.operations.set_deadline(*running, when);
}

bool backend_setup::is_under_way() const noexcept {
  if (stage_ != stage::loading) return stage_ == stage::sharing_id || stage_ == stage::joining;
  return is_eager_ || running->offload == mesh::operation::offload_state::committed;
}

void backend_setup::tear_down(mesh::context& closing) { run(stage::destroying, closing); }

/// The step ends later, from the engine's poll, since the caller may be ending another operation.
void backend_setup::cancel_step() {
  if (running == nullptr || running->offload == mesh::operation::offload_state::committed) return;
  running->protocol.operations.fail(*running, core::cancelled_by(running->rank));
}

void backend_setup::run(stage step, mesh::context& in) {
  using backends::device_action;
  stage_ = step;
  const int rank = owner_.group.ranks->rank();
  const bool via_mesh = step == stage::sharing_id;

  options opts{.tag = static_cast<std::uint32_t>(step),
               .timeout = owner_.engine.settings.setup_timeout};
  if (step == stage::destroying) opts.timeout = teardown_timeout;

  // The lowest rank makes the id. Between two ranks each step is a message from that one.
  const tensor_view id(id_.data(), dtype::uint8, shape(id_.size()));
  if (peer == whole_group) {
    args = {via_mesh ? op_kind::broadcast : op_kind::barrier, {}, id, 0, opts};
  } else {
    args = {rank < peer ? op_kind::send : op_kind::recv, id, id, peer, opts};
  }

  data_path path{.via_backend = !via_mesh, .context = &in};
  if (!via_mesh) {
    auto prepared =
        std::make_shared<backends::preparation>(step == stage::loading   ? device_action::load
                                                : step == stage::joining ? device_action::init
                                                                         : device_action::destroy);
    prepared->id = &id_;
    prepared->hold = hold_ = std::make_shared<bool>();
    path.prepared = std::move(prepared);
  }
  start_data_op({owner_.engine, owner_.group, *this, nullptr, this}, signature_of(args, rank),
                std::move(path));
  // The first step may wait for the other ranks for as long as its operations do.
  if (stage_ == stage::loading && !is_eager_) set_deadline(core::never);
}

void backend_setup::on_end(const error& outcome) {
  hold_.reset();
  mesh::context& lane = owner_.lane();
  const stage done = std::exchange(stage_, stage::ended);
  if (done == stage::destroying) return;
  owner_.wake_waiters();
  const bool was_optional = done == stage::loading && !is_eager_;
  if (!outcome && done == stage::joining) {
    stage_ = stage::ready;
    if (peer == whole_group) owner_.group.gpus_ready = true;
  } else if (!outcome) {
    run(done == stage::loading ? stage::sharing_id : stage::joining, lane);
  } else if (was_optional && outcome == errc::cancelled && !lane.health.broken()) {
    stage_ = stage::idle;
    if (waiters_ > 0) run(stage::loading, lane);
  } else {
    failure_ = outcome;
    if (!was_optional) owner_.engine.protocol.failures.abort(lane.root(), outcome);
  }
}

}  // namespace convene::comm
