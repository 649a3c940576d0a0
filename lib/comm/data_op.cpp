#include "comm/data_op.hpp"

#include "comm/backend_setup.hpp"
#include "tensor/kernels.hpp"

namespace convene::comm {
namespace {

// At most this many collectives run at once on a communicator, which bounds fibers and scratch
// memory. Every rank admits them in the same order, so the oldest is always running everywhere.
// Lanes have no common order, so each lane has its own count.
constexpr std::size_t max_admitted = 64;

}  // namespace

data_op::data_op(op_start&& start, const data_path& path) noexcept
    : comm_op(std::move(start)), setup_steps_(path.setup_steps), via_backend_(path.via_backend) {
  sent_ahead = path.sent_ahead;
  on_stream = path.stream;
  bypass_cache =
      path.bypass_cache || call.args.in.bytes() + call.args.out.bytes() > kernels::cached_bytes;
}

bool data_op::begin_collective(const mesh::signature& signature) {
  protocol.operations.begin_collective(*this, *comm.ctx, signature);
  if (failure) return false;
  admitted_ = comm.admitted < max_admitted;
  if (admitted_) {
    ++comm.admitted;
  } else {
    comm.unadmitted.push_back(*this);
  }
  return admitted_;
}

void data_op::begin_point_to_point(const mesh::signature& signature) {
  if (on_stream != nullptr)
    return protocol.operations.begin_on_stream(*this, *on_stream, signature);
  protocol.operations.begin_point_to_point(*this, *comm.ctx, signature, call.args.peer,
                                           call.args.opts.tag);
}

void data_op::on_end() {
  if (!admitted_) return;
  if (comm.unadmitted.empty()) {
    --comm.admitted;
    return;
  }
  auto& next = static_cast<data_op&>(comm.unadmitted.front());
  comm.unadmitted.pop_front();
  next.admitted_ = true;
  protocol.operations.make_runnable(next);
}

bool data_op::awaits_setup() const noexcept {
  return setup_steps_ > 0 && !comm.root().setup->has_done(setup_steps_);
}

bool data_op::passes_setup() {
  if (!awaits_setup()) return true;
  backend_setup& setup = *comm.root().setup;
  if (!setup.failure()) {
    setup.wake_after_step(*this);
    return false;
  }
  // A user's barrier on the mesh waits for the setup, but does not need it to succeed.
  if (!via_backend_ && setup_steps_ == backend_setup::all_steps) return true;
  protocol.operations.fail(*this, setup.failure());
  return false;
}

std::vector<int> data_op::waiting_for() {
  return awaits_setup() ? std::vector<int>() : comm_op::waiting_for();
}

std::string_view data_op::obstacle() const {
  return awaits_setup() ? "waiting for NCCL to initialise" : "";
}

}  // namespace convene::comm
