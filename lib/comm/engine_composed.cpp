// How the engine runs composed operations and their sub-operations.

#include <algorithm>

#include "comm/engine.hpp"
#include "comm/validate.hpp"
#include "core/failure.hpp"

namespace convene::comm {

void engine::dispose(std::unique_ptr<disposal> things) noexcept {
  // Once the executor's context has been destroyed, nothing would run the handler.
  if (executor()) complete(*things.release());
}

/// Reads what has arrived, for an operation that cannot wait. A link may give one frame at a time.
void engine::drain_links() {
  const core::time_point until = core::clock::now() + std::chrono::microseconds(100);
  for (int reads = 0; read_outside_poll() && (++reads < 16 || core::clock::now() < until);)
    continue;
}

/// Acks are delayed while operations follow each other closely, but for a millisecond at most.
void engine::flush_acks() {
  leave_fast_path();
  protocol_.send_acks();
  links_.write();
  update_idle();
}

/// Returns null if the operation has ended already.
op_state* engine::begin_composed(comm_state& comm, detail::operation& op,
                                 std::shared_ptr<cancel_state>&& cancellation) {
  op_state& state = make_composed(make_state(comm, op, std::move(cancellation)));
  if (!comm.closing) return &state;
  fail_composed(state, comm.has_been_closed(), cancel_mode::graceful);
  return nullptr;
}

/// For a step of a user's Asio composed operation whose `pending` has been dropped, so that its
/// buffers may be gone. A collective still starts its prologue, which touches none of them, so that
/// the other ranks are notified of the cancellation.
void engine::cancel_at_start(comm_state& comm, detail::operation& op,
                             const std::function<composed_op::task(composed_op&)>& make) {
  op_state* const state = begin_composed(comm, op, nullptr);
  if (state == nullptr) return;
  if (state->collective_number) {
    state->composed->body_ = make(*state->composed);
    state->composed->body_.start();
    if (state->composed->body_.done()) return advance_composed(*state);
  }
  fail_composed(*state, core::cancelled_by(state->rank()), cancel_mode::graceful);
}

/// As on the CPU fast path, `op` runs alone, and anything else moves it to the slow path.
void engine::wait_on_fast_path(comm_state& comm, detail::operation& op,
                               std::shared_ptr<cancel_state>&& cancellation,
                               fast_path_op& waiting) {
  linger_until_.reset();
  ++operations_;
  ++comm.operations;
  fast_op_ = {&op, &comm, std::move(cancellation), core::never, &waiting};
}

bool engine::poll_composed_fast_path() {
  const bool has_read = read_outside_poll();
  if (!links_.write() && !has_read) return false;
  const fast_result outcome =
      protocol_is_quiet() ? fast_op_.composed->retry(protocol_) : fast_result::needs_slow_path;
  if (outcome == fast_result::needs_slow_path) {
    begin_slow_composed();
  } else if (outcome == fast_result::done) {
    std::exchange(fast_op_.composed, nullptr)->destroy(pool_);
    fast_op_.cancellation.reset();
    end_fast(*fast_op_.comm, *std::exchange(fast_op_.op, nullptr));
  }
  links_.write();
  return true;
}

void engine::begin_slow_composed() {
  auto [op, owner, cancellation, started, waiting] = std::exchange(fast_op_, {});
  --operations_;  // `make_composed` counts it again.
  --owner->operations;
  const auto destroy = [this](fast_path_op* used) { used->destroy(pool_); };
  const std::unique_ptr<fast_path_op, decltype(destroy)> make(waiting, destroy);
  run_composed(make_composed(make_state(*owner, *op, std::move(cancellation)), started), *make);
  links_.write();
}

/// `started` is `never` if the clock has not been read.
op_state& engine::make_composed(op_state& state, core::time_point started) {
  state.composed = &pool_.make<composed_op>(*this, state);
  linger_until_.reset();
  if (state.kind() == detail::op_kind::serve) {
    state.comm.watchers.push_back(state);
  } else {
    ++operations_;
    ++state.comm.operations;
  }
  if (state.as_sub_op == nullptr &&
      (state.user.args.opts.timeout || state.kind() == detail::op_kind::serve))
    started = core::clock::now();
  if (started != core::never) {
    set_deadline(state, started);
  } else {
    awaiting_deadline_.push_back(state);
  }
  return state;
}

op_state& engine::make_sub_op_state(comm_state& comm, sub_op& begun) {
  op_state& state = make_state(comm, begun, nullptr);
  state.as_sub_op = &begun;
  begun.running = &state;
  return state;
}

void engine::begin_sub_op(comm_state& comm, sub_op& begun, sub_op_options extra) {
  op_state& state = make_sub_op_state(comm, begun);
  ++operations_;
  ++comm.operations;
  mesh::signature sig = signature_of(begun.args, state.rank());
  if (extra.prologue) {
    sig.flags |= mesh::signature::prologue;
    sig.op = static_cast<std::uint8_t>(begun.parent.state_.kind());
  }
  state.needs_backend = gpu_ ? extra.prepared != nullptr : backend_ && !extra.via_mesh;
  if (const error cause =
          state.needs_backend ? backend_->check(begun.args, sig, state.rank()) : error())
    return fail_unstarted(state, cause);
  if (gpu_ && state.needs_backend) state.setup_needed = gpu_setup::steps;
  state.bypass_cache |= extra.bypass_cache;
  state.prepared = std::move(extra.prepared);
  if (!is_collective(state.kind())) state.on_stream = begun.parent.stream_;
  begin_slow_path(state, sig, core::never);
}

std::shared_ptr<comm_state> engine::open_private_lane(comm_state& comm) {
  auto lane = std::make_shared<comm_state>(comm.self);
  add_comm(lane, protocol_.open(*comm.ctx, {.number = comm.ctx->started, .internal = true}));
  ++lane->operations;  // The composed operation's, so that closing `comm` leaves the lane open.
  return lane;
}

/// `state` may be gone when this returns.
void engine::advance_composed(op_state& state) {
  composed_op& op = *state.composed;
  op.require_memory();
  if (const error cause = state.failure ? state.failure : op.pending_failure())
    return fail_composed(state, cause, cancel_mode::graceful);
  if (op.upcall_ != nullptr) return;
  if (op.waiting_) std::exchange(op.waiting_, nullptr).resume();
  if (!op.body_.done()) return;
  op.require_memory();
  if (op.body_.thrown())
    return fail_composed(state, core::to_error(op.body_.thrown()), cancel_mode::graceful);
  if (op.running_.empty()) end(state);
}

/// Fails a composed operation and its sub-operations. It ends now, or when the last of them does.
void engine::fail_composed(op_state& state, const error& cause, cancel_mode mode) {
  composed_op& op = *state.composed;
  if (op.has_sent_all && !state.failure && awaits_outcome(state, cause, mode)) return;
  if (!state.failure) state.failure = op.held_failure_ ? op.held_failure_ : cause;
  const error for_peers = op.error_for_peers ? op.error_for_peers(state.failure) : state.failure;
  op.cancel_accept();
  if (op.lane_) protocol_.abort(*op.lane_->ctx, for_peers);
  for (auto it = op.running_.begin(); it != op.running_.end();)
    cancel(*(it++)->running, for_peers, mode);
  if (op.has_stream()) protocol_.close_stream(op.release_stream(), for_peers);
  links_.write();
  if (op.running_.empty() && (op.upcall_ == nullptr || stopped())) return end(state);
  if (mode != cancel_mode::graceful) drop_deadline(state);
}

/// The transfer may have succeeded at the other end, and a retry after a failure here would then be
/// a duplicate. Returns whether the operation keeps running, to find out.
bool engine::awaits_outcome(op_state& state, const error& cause, cancel_mode mode) {
  composed_op& op = *state.composed;
  const core::time_point now = core::clock::now();
  // The peer's outcome may have arrived in time, while this loop was held up.
  if (mode == cancel_mode::abort_and_wait || (op.held_failure_ && now >= state.deadline))
    drain_links();
  op.irrevocable = op.stream().finished;
  if (op.stream().ended || mode == cancel_mode::abort_and_wait) return false;
  if (op.held_failure_) return now < state.deadline;
  for (auto it = op.running_.begin(); it != op.running_.end();)
    cancel(*(it++)->running, cause, mode);
  if (!op.running_.empty() || op.sub_op_failure_) return false;
  op.held_failure_ = cause;
  move_deadline(state, now + composed_op::time_for_outcome);
  return true;
}

void engine::cancel(op_state& state, const error& cause, cancel_mode mode) {
  if (state.composed != nullptr) return fail_composed(state, cause, mode);
  if (mode == cancel_mode::abort_and_wait) return fail_and_wait(state, cause);
  if (mode == cancel_mode::abort || state.offload != mesh::operation::offload_state::committed)
    fail_op(state, cause);
}

std::vector<int> engine::awaited_by(op_state& state) {
  if (state.composed == nullptr)
    return state.ctx != nullptr ? protocol_.awaited(state) : std::vector<int>();
  const composed_op& op = *state.composed;
  std::vector<int> ranks;
  for (const sub_op& sub : op.running_)
    std::ranges::copy(awaited_by(*sub.running), back_inserter(ranks));
  if (op.has_stream()) ranks.push_back(state.comm.ranks->rank_of(op.stream().peer));
  if (core::is_linked<mesh::in_queue>(op.acceptor_) && op.acceptor_.peer != mesh::any_peer)
    ranks.push_back(state.comm.ranks->rank_of(op.acceptor_.peer));
  if (ranks.empty() && op.awaited) ranks = op.awaited();
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  return ranks;
}

void engine::end_composed(op_state& state) {
  composed_op& op = *state.composed;
  op.cancel_accept();
  if (op.has_stream()) protocol_.close_stream(op.release_stream(), {});
  if (state.failure && (op.irrevocable || (op.has_succeeded && op.has_succeeded())))
    state.failure = {};
  const std::shared_ptr<comm_state> lane = std::move(op.lane_);
  pool_.destroy(*std::exchange(state.composed, nullptr));
  if (lane) {
    lane->closing = true;
    --lane->operations;
    advance_closing(*lane);
  }
  if (state.kind() == detail::op_kind::serve && state.comm.closing && state.failure == errc::closed)
    state.failure = {};
  links_.write();
}

void engine::end_sub_op(sub_op& ended, const error& failure) {
  composed_op& op = ended.parent;
  ended.running = nullptr;
  ended.result = failure;
  core::unlink<composed_op>(ended);
  op.ended_.push_back(ended);
  if (failure && !ended.tolerated && !op.sub_op_failure_) op.sub_op_failure_ = failure;
  op.wake();
}

}  // namespace convene::comm
