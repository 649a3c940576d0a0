#include "comm/comm_tree.hpp"

#include "comm/comm_handle.hpp"
#include "comm/comm_op.hpp"
#include "comm/device_group.hpp"
#include "comm/identity.hpp"

namespace convene::comm {
namespace {

// `catch_up` runs after this many new lanes. Their control frames are fewer than one write takes,
// so a later control frame does not wait behind them.
constexpr unsigned lanes_per_catch_up = 8;
constexpr auto catch_up_time = std::chrono::microseconds(100);
// One step of a sweep visits only this many lanes, since closing one may take a system call.
constexpr int lanes_per_sweep = 32;

void discard_with_lanes(comm_state& comm) noexcept {
  const std::shared_ptr<comm_state> alive = std::move(comm.self);
  while (!comm.lanes.empty()) discard_with_lanes(comm.lanes.front());
  core::unlink<in_tree>(comm);
  core::unlink<mesh::in_sweep>(comm);
  comm.closing = true;
  comm.ctx = nullptr;
  comm.gpus.reset();
  comm.backend_group.reset();
  comm.release_id();
}

}  // namespace

comm_tree::comm_tree(engine& owner) noexcept : engine_(owner), protocol_(owner.protocol) {}

std::shared_ptr<comm_state> comm_tree::make_group(const mesh::context& ctx, std::uint64_t id,
                                                  std::uint64_t epoch) const {
  return std::make_shared<comm_state>(
      ctx.ranks, cpu::facts_of(*ctx.ranks, hosts_, engine_.settings.algorithm), id, epoch);
}

void comm_tree::add_group(const std::shared_ptr<comm_state>& group, mesh::context& ctx) {
  if (!engine_.linger.is_open()) return;
  add(group, ctx);
  engine_.offloader.attach(*group);
}

communicator comm_tree::open_group(mesh::context& formed, std::uint64_t epoch) {
  const auto group = make_group(formed, id_of_group(engine_.settings.id, formed), epoch);
  add_group(group, formed);
  return detail::comm_handle::make_handle(engine_.share(), group);
}

void comm_tree::add_lane(const std::shared_ptr<comm_state>& lane) {
  const bool was_behind = is_behind();
  if (was_behind) bring_up_to_date(*lane->parent);
  if (lane->parent->closing) return;
  add(lane, protocol_.contexts.open(*lane->parent->ctx, {.number = lane->number}));
  if (++lanes_opened_ % lanes_per_catch_up == 0) return catch_up();
  // The frame that opens the lane can share a system call with its first operation's frames.
  if (!was_behind) engine_.cork();
}

std::shared_ptr<comm_state> comm_tree::open_private_lane(comm_state& parent) {
  auto lane = std::make_shared<comm_state>(parent.self);
  add(lane, protocol_.contexts.open(
                *parent.ctx, {.number = parent.ctx->collectives.started(), .internal = true}));
  return lane;
}

void comm_tree::add(const std::shared_ptr<comm_state>& comm, mesh::context& ctx) noexcept {
  comm->ctx = &ctx;
  comm->closing = false;
  comm->self = comm;
  comm->parent ? comm->parent->lanes.push_back(*comm) : groups_.push_back(*comm);
}

/// Writes and reads the links. Otherwise a rank whose lanes never wait for anything would never
/// read, and so never learn that it may free their contexts.
void comm_tree::catch_up() {
  engine_.links.write();
  if (!protocol_.quotas.awaits_openings()) return;
  const core::time_point until = core::clock::now() + catch_up_time;
  while (engine_.links.read() && protocol_.quotas.awaits_openings() && core::clock::now() < until)
    continue;
}

void comm_tree::abort(comm_state& comm, const error& cause) {
  if (comm.ctx != nullptr) return protocol_.failures.abort(*comm.ctx, cause);
  if (comm.aborted || comm.lanes.empty()) return;
  comm.aborted = cause;
  sweep_lanes(comm);
  // Committed operations end only when their group's context is aborted. This rank has left that
  // context, but it still exists as the root of the lanes' contexts, so reach it through a lane.
  comm_state* held = &comm;
  while (held->ctx == nullptr && !held->lanes.empty()) held = &held->lanes.front();
  if (!comm.parent && held->ctx != nullptr) protocol_.failures.abort(held->ctx->root(), cause);
}

void comm_tree::evict(comm_state& comm, int rank) {
  if (comm.ctx != nullptr) protocol_.evictions.evict(*comm.ctx, rank);
}

void comm_tree::release(comm_state& comm) {
  if (!std::exchange(comm.closing, true)) advance_closing(comm);
}

void comm_tree::close(comm_state& comm) {
  comm.closing = comm.closes_lanes = true;
  comm.lanes.empty() ? advance_closing(comm) : sweep_lanes(comm);
}

void comm_tree::close_some() { sweeping_.empty() ? close(groups_.front()) : sweep(); }

/// Starts passing the close or the abort of `comm` to its lanes, a bounded number in each step.
void comm_tree::sweep_lanes(comm_state& comm) {
  comm.lanes.begin_sweep();
  if (!core::is_linked<mesh::in_sweep>(comm)) sweeping_.push_front(comm);
  if (!in_sweep_) sweep();
}

void comm_tree::sweep() {
  in_sweep_ = true;
  for (int steps = 0; steps < lanes_per_sweep && !sweeping_.empty(); ++steps) {
    comm_state& comm = sweeping_.front();
    if (comm_state* child = comm.lanes.next()) {
      inherit(*child);
    } else {
      sweeping_.pop_front();
      advance_closing(comm);
    }
  }
  in_sweep_ = false;
}

/// Applies the parent's abort or close, if any, to the lane `comm`.
void comm_tree::inherit(comm_state& comm) {
  const std::shared_ptr<comm_state> alive = comm.self;
  if (comm.parent->aborted) abort(comm, comm.parent->aborted);
  if (comm.parent->closes_lanes && !comm.closes_lanes) close(comm);
}

void comm_tree::bring_up_to_date(comm_state& comm) {
  if (comm.parent) {
    bring_up_to_date(*comm.parent);
    if (comm.self) inherit(comm);
  }
  if (comm.ctx != nullptr) protocol_.sweeps.bring_up_to_date(*comm.ctx);
}

/// Leaves the context of a closing `comm` that has no operations. Once it has no lanes either,
/// removes it from the tree, which may destroy it.
void comm_tree::advance_closing(comm_state& comm) {
  if (!comm.closing || comm.operations > 0) return;
  if (comm.ctx != nullptr) {
    while (!comm.watchers.empty())
      comm.watchers.front().fail(comm.has_been_closed(), fail_mode::abort);
    protocol_.contexts.leave(*std::exchange(comm.ctx, nullptr));
    comm.release_id();
  }
  if (!comm.lanes.empty() || !comm.self) return;
  if (comm.gpus && !leave_gpus(comm)) return;
  // Write the `leave` frames now. The backend's `close`, which may follow, can block until the
  // peers have them, and a lane's `close_op` ends at once if they have been written.
  const bool is_awaited = !comm.parent || !comm.closers.empty();
  if (is_awaited) engine_.links.release_notices();
  // One step of a sweep closes more lanes than one write takes, so their frames would pile up.
  if (is_awaited || in_sweep_) engine_.links.write();

  const std::shared_ptr<comm_state> alive = std::move(comm.self);
  core::unlink<in_tree>(comm);
  core::unlink<mesh::in_sweep>(comm);
  if (!comm.gpus) comm.backend_group.reset();
  if (comm.parent) advance_closing(*comm.parent);
  if (groups_.empty()) engine_.linger.begin_leaving();
  while (!comm.closers.empty()) {
    comm_op& closer = comm.closers.front();
    comm.closers.pop_front();
    closer.advance();
  }
}

/// Returns false if `group` is the last, and has to stay until `poll_closing` finds that the other
/// groups' teardowns have ended.
bool comm_tree::leave_gpus(comm_state& group) {
  if (&groups_.front() != &groups_.back()) {
    closing_.add(group.self);
    return true;
  }
  awaits_teardowns_ = !closing_.try_clear();
  if (awaits_teardowns_) return false;
  group.gpus->leave();
  group.gpus.reset();
  return true;
}

bool comm_tree::poll_closing() {
  if (!awaits_teardowns_) return closing_.poll();
  advance_closing(groups_.front());
  return !awaits_teardowns_;
}

void comm_tree::discard() noexcept {
  closing_.discard();
  awaits_teardowns_ = false;
  while (!groups_.empty()) discard_with_lanes(groups_.front());
}

}  // namespace convene::comm
