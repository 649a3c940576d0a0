#include "comm/data_op.hpp"

#include "comm/backend_setup.hpp"
#include "tensor/kernels.hpp"

namespace convene::comm {
namespace {

// At most this many collectives run at once on a communicator, which bounds fibers and scratch
// memory. Every rank admits them in the same order, so the oldest is always running everywhere.
// Lanes have no common order, so each lane has its own count.
constexpr std::size_t max_admitted = 64;

// A collective that has waited this long asks the other ranks whether they have started it, so that
// a timeout can name those that have not.
constexpr std::chrono::nanoseconds query_status_after = std::chrono::milliseconds(50);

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

/// Each round of queries has twice as long as the last, unless the deadline leaves less.
std::chrono::nanoseconds data_op::soft_timeout() const noexcept {
  const int rounds = mesh::status_queries::rounds_for(comm.ranks->size());
  if (!is_collective(kind()) || query_round_ == rounds) return forever;
  return std::min(query_status_after * (1 << query_round_), timeout / (rounds + 1));
}

void data_op::on_soft_timeout() {
  // If the loop has been held up, there may be time only for the last round.
  const bool is_late = deadline - core::clock::now() < timeout / 3;
  query_round_ = is_late ? mesh::status_queries::rounds_for(comm.ranks->size()) : query_round_ + 1;
  if (is_running()) protocol.queries.query(*this, query_round_);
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
