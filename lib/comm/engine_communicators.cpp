// How the engine creates, aborts and closes communicators.

#include <algorithm>

#include "comm/comm_handle.hpp"
#include "comm/engine.hpp"
#include "comm/identity.hpp"
#include "core/failure.hpp"

namespace convene::comm {
namespace {

using detail::op_kind;

// Fewer than one write takes, so that a later control frame does not wait behind these lanes' own.
constexpr unsigned lanes_per_catch_up = 8;
constexpr auto catch_up_time = std::chrono::microseconds(100);
// Closing a lane may take a system call.
constexpr int lanes_per_sweep = 32;
constexpr int closes_per_slice = 256;

}  // namespace

std::shared_ptr<comm_state> engine::make_group(const mesh::context& ctx, std::uint64_t id) const {
  return std::make_shared<comm_state>(ctx.ranks,
                                      cpu::facts_of(*ctx.ranks, hosts_, settings_.algorithm), id);
}

std::shared_ptr<comm_state> engine::open_world() {
  auto world = make_group(protocol_.world(), settings_.id);
  submit([this, world] {
    world->closing = stage_ != stage::open;
    if (world->closing) return;
    world->backend_group = std::move(world_handle_);
    add_comm(world, protocol_.world());
    if (gpu_) begin_gpu_setup(*world);
  });
  return world;
}

std::shared_ptr<comm_state> engine::open_lane(const std::shared_ptr<comm_state>& parent,
                                              std::uint64_t id) {
  auto comm = std::make_shared<comm_state>(parent, id);
  submit([this, comm] {
    comm->closing = true;
    if (failure_) return;
    leave_fast_path();
    if (is_behind()) bring_up_to_date(*comm->parent);
    if (comm->parent->closing) return;
    comm->closing = false;
    add_comm(comm, protocol_.open(*comm->parent->ctx, {.number = comm->number}));
    // Otherwise the frame that opens the lane is written with its first operation's frames.
    if (++lanes_opened_ % lanes_per_catch_up == 0) catch_up();
  });
  return comm;
}

/// Writes and reads the links. Otherwise a rank whose lanes never wait for anything would never
/// read, and so never learn that it may free their contexts.
void engine::catch_up() {
  links_.write();
  if (protocol_.awaits_openings()) {
    const core::time_point until = core::clock::now() + catch_up_time;
    while (read_outside_poll() && protocol_.awaits_openings() && core::clock::now() < until)
      continue;
    links_.write();
  }
  update_idle();
}

void engine::add_comm(const std::shared_ptr<comm_state>& comm, mesh::context& ctx) {
  comm->ctx = &ctx;
  comm->self = comm;
  comm->parent ? comm->parent->lanes.push_back(*comm) : groups_.push_back(*comm);
}

/// Opens the new group's context first, so that the other ranks are notified however the call ends.
void engine::begin_forming(op_state& state) {
  comm_state& comm = state.comm;
  state.extras = std::make_unique<op_extras>();
  if (state.kind() == op_kind::split) {
    state.extras->table.emplace(*comm.ranks, state.user.args.color, state.user.args.key);
    state.extras->formed =
        &protocol_.open(*comm.ctx, {mesh::context_kind::split, comm.ctx->started});
  } else {
    state.extras->formed = &protocol_.begin_shrink(state, *comm.ctx, settings_.quorum);
  }
}

void engine::end_forming(op_state& state) {
  mesh::context& ctx = *state.extras->formed;
  if (const auto& table = state.extras->table; table && !state.failure) {
    std::vector<int> peers = table->members(*state.comm.ranks);
    if (!peers.empty()) protocol_.narrow(ctx, std::move(peers));
  }
  if (ctx.forming && state.kind() == op_kind::shrink) {
    protocol_.pause_shrink(ctx);
  } else if (ctx.forming) {
    protocol_.leave(ctx);
  } else {
    auto formed = make_group(ctx, id_of_group(settings_.id, ctx));
    add_comm(formed, ctx);
    if (backend_) attach_backend(*formed);
    result_of<communicator>(state.user) = detail::comm_handle::make_handle(
        std::static_pointer_cast<engine>(shared_from_this()), formed);
  }
  links_.write();
}

void engine::begin_watch(op_state& state) {
  if (state.comm.ctx == nullptr) {
    state.failure = state.comm.has_been_closed();
    return end(state);
  }
  state.comm.watchers.push_back(state);
  protocol_.watch(state, *state.comm.ctx);
  set_deadline(state, core::clock::now());
}

void engine::end_watch(op_state& state) {
  if (!state.failure) result_of<error>(state.user) = state.comm.ctx->why_watches_end();
}

void engine::abort(const std::shared_ptr<comm_state>& comm, error cause) {
  submit([this, comm, why = std::move(cause)] {
    if (failure_) return;
    leave_fast_path();
    abort_tree(*comm, why);
    links_.write();
    abort_gpu_groups();
    update_idle();
  });
}

void engine::abort_tree(comm_state& comm, const error& cause) {
  if (comm.ctx != nullptr) return protocol_.abort(*comm.ctx, cause);
  if (comm.aborted || comm.lanes.empty()) return;
  comm.aborted = cause;
  sweep_lanes(comm);
  // Operations that a backend has committed to end only when their group's context is aborted. This
  // rank has left that context, but it lives on as the root of the lanes' contexts.
  comm_state* held = &comm;
  while (held->ctx == nullptr && !held->lanes.empty()) held = &held->lanes.front();
  if (!comm.parent && held->ctx != nullptr) protocol_.abort(held->ctx->root(), cause);
}

void engine::release(const std::shared_ptr<comm_state>& comm) {
  comm->release_id();
  submit([this, comm] {
    if (failure_ || std::exchange(comm->closing, true)) return;
    leave_fast_path();
    advance_closing(*comm);
    update_idle();
  });
}

void engine::begin_close(op_state& state) {
  comm_state& comm = state.comm;
  set_deadline(state, core::clock::now());
  if (comm.self) {
    comm.closers.push_back(state);
    close_tree(comm);
  } else {
    comm.release_id();
    await_delivery(state);
  }
  update_idle();
}

void engine::close_tree(comm_state& comm) {
  comm.closing = comm.closes_lanes = true;
  comm.lanes.empty() ? advance_closing(comm) : sweep_lanes(comm);
}

/// As in the mesh, a close or an abort reaches the lanes a slice at a time.
void engine::sweep_lanes(comm_state& comm) {
  comm.lanes.begin_sweep();
  if (!mesh::is_linked<mesh::in_sweep>(comm)) sweeping_.push_front(comm);
  if (!in_sweep_) sweep_comms();
}

void engine::sweep_comms() {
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

void engine::inherit(comm_state& comm) {
  const std::shared_ptr<comm_state> alive = comm.self;
  if (comm.parent->aborted) abort_tree(comm, comm.parent->aborted);
  if (comm.parent->closes_lanes && !comm.closes_lanes) close_tree(comm);
}

/// Applies a close or abort that a sweep has yet to bring to `comm`, so that new operations see it.
void engine::bring_up_to_date(comm_state& comm) {
  if (comm.parent) {
    bring_up_to_date(*comm.parent);
    if (comm.self) inherit(comm);
  }
  if (comm.ctx != nullptr) protocol_.bring_up_to_date(*comm.ctx);
}

/// `comm` may be gone when this returns.
void engine::advance_closing(comm_state& comm) {
  if (!comm.closing || comm.operations > 0) return;
  if (comm.ctx != nullptr) {
    while (!comm.watchers.empty()) fail_op(comm.watchers.front(), comm.has_been_closed());
    protocol_.leave(*std::exchange(comm.ctx, nullptr));
    comm.release_id();
    links_.write();
  }
  if (!comm.lanes.empty() || !comm.self) return;

  const std::shared_ptr<comm_state> alive = std::move(comm.self);
  mesh::unlink<in_tree>(comm);
  mesh::unlink<mesh::in_sweep>(comm);
  comm.backend_group.reset();
  if (comm.parent) advance_closing(*comm.parent);
  if (groups_.empty() && stage_ == stage::open) {
    stage_ = stage::leaving;
    linger_until_ = core::after(core::clock::now(), settings_.liveness);
  }
  while (!comm.closers.empty()) await_delivery(comm.closers.front());
}

void engine::await_delivery(op_state& state) {
  mesh::unlink<in_comm>(state);
  if (stage_ == stage::closed) return end(state);
  state.extras->last_frames = protocol_.mark_controls(*state.comm.ranks);
  state.extras->linger_until = core::after(core::clock::now(), settings_.liveness);
  if (stage_ == stage::open && state.comm.parent && state.extras->last_frames.empty())
    return end(state);
  delivering_[state.comm.ranks.get()].push_back(state);
  next_check_ = {};
}

/// Ends the `close` operations that are done. The engine's last one ends when the links close. Any
/// other ends once its last frames are written; a group's also waits for the peers' kernels, in
/// case the process exits next, unless traffic goes on. After `liveness`, a close waits only for
/// data that a success here relies on.
void engine::advance_delivery(core::time_point now) {
  const auto is_overdue = [now](const auto& entry) {
    return !entry.second.empty() && now >= entry.second.front().extras->linger_until;
  };
  if (stage_ == stage::leaving && std::ranges::any_of(delivering_, is_overdue) &&
      links_.has_delivered_data()) {
    close_links();
  }
  if (stage_ != stage::open) return;
  int ended = 0;
  for (auto& entry : delivering_) {
    while (!entry.second.empty()) {
      if (ended == closes_per_slice) {
        next_check_ = {};
        return;
      }
      op_state& state = entry.second.front();
      const bool overdue = is_overdue(entry);
      if (!overdue && !protocol_.has_sent(state.extras->last_frames)) break;
      state.extras->last_frames.clear();
      const bool may_exit = !state.comm.parent && operations_ == 0;
      if (may_exit && !(overdue ? links_.has_delivered_data() : links_.drained())) break;
      end(state);
      ++ended;
    }
  }
  std::erase_if(delivering_, [](const auto& entry) { return entry.second.empty(); });
}

bool engine::has_delivered() const noexcept {
  return stage_ == stage::open && std::ranges::any_of(delivering_, [this](const auto& entry) {
           if (entry.second.empty()) return false;
           const mesh::control_mark& last_frames = entry.second.front().extras->last_frames;
           return !last_frames.empty() && protocol_.has_sent(last_frames);
         });
}

/// With no operation left, it remains to deliver control frames, and perhaps to close the links.
void engine::update_idle() {
  if (operations_ > 0 || stage_ == stage::closed) return;
  if (stage_ == stage::leaving) {
    if (!protocol_.has_output() && links_.drained()) close_links();
  } else if (!protocol_.has_output()) {
    linger_until_.reset();
  } else if (!linger_until_) {
    linger_until_ = core::after(core::clock::now(), settings_.liveness);
  }
}

void engine::close_links() {
  stage_ = stage::closed;
  linger_until_.reset();
  unwatch_all();
  links_.clear();
  backend_.reset();
  for (auto& entry : delivering_) {
    while (!entry.second.empty()) end(entry.second.front());
  }
  delivering_.clear();
}

}  // namespace convene::comm
