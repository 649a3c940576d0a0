// The engine's setting up of a group's GPUs, which goes on behind the group's first operations,
// and its giving them up.

#include "comm/engine.hpp"
#include "comm/validate.hpp"

namespace convene::comm {
namespace {

using detail::op_kind;
using purpose = backends::preparation::purpose;

/// An operation that nobody waits for.
class setup_step final : public detail::operation {
 public:
  explicit setup_step(detail::request&& arguments) noexcept : operation(std::move(arguments)) {}

  void complete() override { delete this; }
  void destroy() noexcept override { delete this; }
};

}  // namespace

/// Three collectives, which take the group's first numbers. Each waits for the one before.
void engine::begin_gpu_setup(session& s) {
  s.setup = std::make_unique<gpu_setup>();
  linger_until_.reset();
  int step = 0;
  for (const purpose what : {purpose::introduction, purpose::data, purpose::joining}) {
    const op_kind kind = what == purpose::data ? op_kind::broadcast : op_kind::barrier;
    auto& op = *new setup_step(
        detail::request(kind, {}, s.setup->key, 0, {.timeout = settings_.setup_timeout}));
    op.args.unseen = true;
    operations_in_hand_.push(op);
    ++operations_;
    ++s.operations;
    job& j = make_job(s, op, nullptr);
    j.is_setup = true;
    j.setup_needed = step++;
    j.delegated = kind == op_kind::barrier;
    if (j.delegated) j.prepared = std::make_shared<backends::preparation>(what);
    launch(j, signature_of(op.args, j.rank()), core::clock::now());
  }
}

/// If not, it will be ready again when the setup has gone on, or it has failed.
bool engine::is_set_up_for(job& j) {
  gpu_setup& setup = *j.owner.root().setup;
  if (setup.steps_done >= j.setup_needed) return true;
  if (!setup.failure) {
    if (!mesh::is_linked<in_session>(j)) setup.held.push_back(j);
    return false;
  }
  if (!j.delegated && !j.is_setup) return true;
  node_.fail(j, setup.failure);
  return false;
}

void engine::end_setup_step(job& j) {
  gpu_setup& setup = *j.owner.setup;
  if (!j.failure) j.owner.gpus_ready = ++setup.steps_done == gpu_setup::steps;
  if (j.failure && !setup.failure) {
    setup.failure = j.failure;
    if (!j.owner.lane->trouble()) node_.abort(*j.owner.lane, j.failure);
  }
  for (; !setup.held.empty(); setup.held.pop_front()) node_.make_ready(setup.held.front());
}

/// Also those with nothing in flight here: a rank's abort may wait for the others on its host.
void engine::abandon_broken_groups() {
  if (!gpu_ || !node_.take_aborts()) return;
  for (const session& s : groups_) {
    if (s.attached && s.lane != nullptr && s.lane->sealed) gpu_->abandon(s.id);
  }
}

}  // namespace convene::comm
