#include "comm/data_op.hpp"

#include "comm/device_group.hpp"
#include "core/failure.hpp"
#include "tensor/kernels.hpp"

namespace convene::comm {
namespace {

// At most this many collectives run at once on a communicator, which bounds fibers and scratch
// memory. Every rank admits them in the same order, so the oldest is always running everywhere.
// Lanes have no common order, so each lane has its own count.
constexpr std::size_t max_admitted = 64;

}  // namespace

data_op::data_op(op_start&& start, const data_path& path) noexcept
    : comm_op(std::move(start)),
      context_(path.context),
      needs_setup_(path.needs_setup),
      via_backend_(path.via_backend) {
  sent_ahead = path.sent_ahead;
  on_stream = path.stream;
  bypass_cache =
      path.bypass_cache || call.args.in.bytes() + call.args.out.bytes() > kernels::cached_bytes;
}

bool data_op::begin_collective(const mesh::signature& signature) {
  protocol.operations.begin_collective(*this, own_context(), signature);
  if (failure || context_ != nullptr) return !failure;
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
  // With no other rank left, the receive fails unless it finds a message. One that this rank has
  // sent to itself may still be on its link.
  if (call.args.peer == any_rank && protocol.losses.absence_of_all(own_context())) {
    engine.links.write();
    engine.links.drain();
  }
  protocol.operations.begin_point_to_point(*this, own_context(), signature, call.args.peer,
                                           call.args.opts.tag);
}

bool data_op::packs_the_rest() {
  try {
    if (!staging_) staging_ = std::make_unique<staging>(engine.pool, call.args, rank);
  } catch (const std::bad_alloc&) {
    protocol.operations.fail(*this, core::on_rank(rank, core::out_of_memory()));
    return false;
  }
  if (staging_->pack_some()) return true;
  protocol.operations.make_runnable(*this);
  return false;
}

bool data_op::unpacks_the_rest() noexcept {
  if (staging_->unpack_some()) return true;
  protocol.operations.make_runnable(*this);
  return false;
}

bool data_op::knows_peer() noexcept {
  if (call.args.peer == any_rank && peer != mesh::any_peer)
    call.args.peer = comm.ranks->rank_of(peer);
  return call.args.peer != any_rank;
}

/// A receive that has yet to unpack its data, or to give its sender, has nothing to report.
bool data_op::has_taken_effect() const noexcept {
  return comm_op::has_taken_effect() &&
         (kind() != detail::op_kind::recv || (!staging_ && !call.args.flag));
}

void data_op::on_end() {
  if (call.args.flag && knows_peer()) result_of<int>(call) = call.args.peer;
  if (setup_ != nullptr) wait_for(nullptr);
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

bool data_op::passes_setup() {
  device_group& gpus = *comm.root().gpus;
  wait_for(gpus.setup_for(call.args, via_backend_));
  needs_setup_ = setup_ != nullptr;
  if (!needs_setup_) return true;
  if (setup_->failure()) {
    // The cause, such as a member's loss, may yet reach the operation in its own words.
    protocol.sweeps.bring_up_to_date(*this);
    protocol.operations.fail(*this, setup_->failure());
  } else {
    gpus.wake_after_step(*this);
  }
  return false;
}

void data_op::wait_for(backend_setup* setup) {
  backend_setup* const previous = std::exchange(setup_, setup);
  if (setup == previous) return;
  if (previous != nullptr) previous->remove_waiter();
  if (setup != nullptr) setup->add_waiter();
}

/// Until a setup is under way, the operation is waiting for the ranks that have not started it.
bool data_op::awaits_nccl() const noexcept { return setup_ != nullptr && setup_->is_under_way(); }

std::vector<int> data_op::waiting_for() {
  return awaits_nccl() ? std::vector<int>() : comm_op::waiting_for();
}

std::string_view data_op::obstacle() const {
  return awaits_nccl() ? "waiting for NCCL to initialise" : "";
}

}  // namespace convene::comm
