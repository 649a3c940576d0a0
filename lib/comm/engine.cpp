#include "comm/engine.hpp"

#include <algorithm>

#include <asio/post.hpp>

#include "comm/validate.hpp"
#include "core/failure.hpp"
#include "tensor/kernels.hpp"

namespace convene::comm {
namespace {

using namespace std::chrono_literals;
using detail::op_kind;

// A communicator's collectives beyond this are queued, which bounds fibers and scratch. Every rank
// admits them in the same order, so the oldest is always running everywhere. Lanes have no common
// order, so each has its own count.
constexpr std::size_t max_running = 64;
constexpr auto max_drain_interval = 32ms;
constexpr std::size_t deadlines_set_at_once = 512;
// Small operations advance in batches, so that their frames share a system call.
constexpr std::size_t batch_bytes = std::size_t{64} << 10;
constexpr std::size_t op_weight = batch_bytes / 16;

/// Whether a communicator that is closing waits for operations of this kind.
constexpr bool is_operation(op_kind kind) noexcept {
  return kind != op_kind::close && kind != op_kind::failed && kind != op_kind::serve;
}

}  // namespace

std::shared_ptr<engine> engine::create(const asio::any_io_executor& executor,
                                       const engine_settings& settings,
                                       std::shared_ptr<backend> data_backend,
                                       std::shared_ptr<link::local_hub> hub,
                                       std::span<const int> local_peers) {
  auto self = core::make_fork_safe<engine>(executor, settings);
  self->gpu_ = std::dynamic_pointer_cast<backends::device_backend>(data_backend);
  self->has_local_peers_ = local_peers.size() > 1;
  self->bind_to_process();
  self->attach(self->gpu_ || std::ssize(local_peers) < settings.size ? settings.spin : 0ns);
  self->add_links(link::make_local_transport(self->protocol_, std::move(hub), settings.rank,
                                             self->make_waker()),
                  local_peers);
  if (data_backend) {
    if (!self->gpu_) self->backend_name_ = data_backend->name();
    self->backend_ = std::make_unique<backends::dispatcher>(
        std::move(data_backend), self->protocol_, settings.id, self->make_waker());
    self->world_handle_ = self->backend_->attach(settings.id, *self->protocol_.world().ranks);
  }
  return self;
}

engine::engine(const asio::any_io_executor& executor, const engine_settings& settings)
    : poller(executor),
      settings_(settings),
      protocol_(settings.rank, settings.size, mesh::limits::for_size(settings.size), pool_),
      links_(protocol_),
      cpu_fast_path_(protocol_),
      link_names_(static_cast<std::size_t>(settings.size)) {}

engine::~engine() { unwatch_all(); }

void engine::add_links(std::unique_ptr<link::transport> transport, std::span<const int> peers) {
  const int fd = transport->descriptor();
  for (const int peer : peers) link_names_[static_cast<std::size_t>(peer)] = transport->name(peer);
  links_.add(std::move(transport), peers);
  if (fd >= 0) watch(fd);
}

void engine::start(const std::shared_ptr<comm_state>& comm, detail::operation& op,
                   asio::cancellation_slot slot) {
  if (stopped() || is_inherited()) return fail_unusable(op);
  std::shared_ptr<cancel_state> cancellation = initiate(*comm, op, slot);
  if (op.args.kind == op_kind::close) {
    return submit([this, comm, &op, cancellation = std::move(cancellation)]() mutable {
      if (!register_op(*comm, op)) return;
      op_state& state = make_state(*comm, op, std::move(cancellation));
      state.extras = std::make_unique<op_extras>();
      state.extras->closed = comm;
      begin_close(state);
    });
  }
  // A raw pointer is safe: `comm` lives until its `release` runs, which is submitted after this.
  submit([this, owner = comm.get(), &op, cancellation = std::move(cancellation),
          prepared = gpu_ ? prepare_for_gpu(*comm, op) : nullptr]() mutable {
    begin(*owner, op, std::move(cancellation), std::move(prepared));
  });
}

void engine::fail_unusable(detail::completion& call) const {
  if (stopped()) return call.destroy();
  call.result = error(errc::invalid_argument,
                      "the communicator belongs to the parent of this forked process");
  const auto destroy = [](detail::completion* uncalled) { uncalled->destroy(); };
  asio::post(executor(), [owned = std::unique_ptr<detail::completion, decltype(destroy)>(
                              &call)]() mutable { owned.release()->complete(); });
}

void engine::begin(comm_state& comm, detail::operation& op,
                   std::shared_ptr<cancel_state>&& cancellation,
                   std::shared_ptr<const backends::preparation>&& prepared) {
  if (!register_op(comm, op)) return;
  if (op.args.kind == op_kind::failed)
    return begin_watch(make_state(comm, op, std::move(cancellation)));
  ++operations_;
  ++comm.operations;
  if (comm.closing) {
    op_state& state = make_state(comm, op, std::move(cancellation));
    state.failure = comm.has_been_closed();
    return end(state);
  }
  linger_until_.reset();
  const int rank = comm.ranks->rank();
  if (cancellation && suits_backend(op.args.kind) && detail::was_dropped(op))
    return fail_unstarted(make_state(comm, op, std::move(cancellation)), error(errc::cancelled));
  if (const error cause = validate(op.args, rank, comm.ranks->size(), !backend_)) {
    return fail_unstarted(make_state(comm, op, std::move(cancellation)), cause);
  }
  const mesh::signature sig = signature_of(op.args, rank);
  if (prepared && prepared->failure)
    return fail_unstarted(make_state(comm, op, std::move(cancellation)), prepared->failure);
  const bool needs_backend = gpu_ ? prepared != nullptr : backend_ && suits_backend(sig.kind);
  if (const error cause = needs_backend ? backend_->check(op.args, sig, rank) : error()) {
    return fail_unstarted(make_state(comm, op, std::move(cancellation)), cause);
  }
  const auto started = op.args.opts.timeout ? core::clock::now() : core::never;
  const detail::op_args& args = op.args;
  if (args.kind == op_kind::send && !needs_backend && cpu_fast_path_.send(*comm.ctx, args, sig)) {
    end_fast(comm, op);
  } else if (operations_ == 1 && !needs_backend && protocol_is_quiet() &&
             cpu_fast_path_.start(*comm.ctx, comm.facts, args, sig)) {
    fast_op_ = {&op, &comm, std::move(cancellation), started};
  } else {
    op_state& state = make_state(comm, op, std::move(cancellation));
    state.needs_backend = needs_backend;
    if (gpu_ && (needs_backend || sig.kind == op_kind::barrier))
      state.setup_needed = gpu_setup::steps;
    state.prepared = std::move(prepared);
    begin_slow_path(state, sig, started);
  }
  links_.write();
}

op_state& engine::make_state(comm_state& comm, detail::operation& op,
                             std::shared_ptr<cancel_state>&& cancellation) {
  auto& state = pool_.make<op_state>(comm, op, std::move(cancellation));
  states_.push_back(state);
  if (state.cancellation) state.cancellation->target = &state;
  state.collective_number = sequence_of(comm, op.args.kind);
  state.bypass_cache = op.args.in.bytes() + op.args.out.bytes() > kernels::cached_bytes;
  return state;
}

/// `started` is `never` if the clock has not been read.
void engine::begin_slow_path(op_state& state, const mesh::signature& sig,
                             core::time_point started) {
  if (state.kind() == op_kind::split || state.kind() == op_kind::shrink) begin_forming(state);
  if (is_collective(state.kind())) {
    begin_collective(state, sig);
  } else if (state.kind() != op_kind::shrink) {
    begin_point_to_point(state, sig);
  }
  if (started != core::never) {
    set_deadline(state, started);
  } else {
    awaiting_deadline_.push_back(state);
  }
}

void engine::begin_collective(op_state& state, const mesh::signature& sig) {
  comm_state& comm = state.comm;
  protocol_.begin_collective(state, *comm.ctx, sig);
  if (state.failure) return;
  if (comm.running == max_running) return comm.unadmitted.push_back(state);
  state.admitted = true;
  ++comm.running;
  run(state);
}

void engine::begin_point_to_point(op_state& state, const mesh::signature& sig) {
  const detail::op_args& args = state.user.args;
  if (state.on_stream != nullptr) {
    protocol_.begin_on_stream(state, *state.on_stream, sig);
  } else {
    protocol_.begin_point_to_point(state, *state.comm.ctx, sig, args.peer, args.opts.tag);
  }
  if (state.needs_backend) {
    if (!state.failure) offload(state);
  } else if (state.kind() == op_kind::send) {
    protocol_.send(state, state.own, args.peer, {args.in.data, args.in.bytes()});
  } else {
    protocol_.receive(state, state.own, args.peer, {args.out.data, args.out.bytes()});
  }
}

bool engine::poll_cpu_fast_path() {
  const auto status = cpu_fast_path_.try_finish(*fast_op_.comm->ctx, fast_op_.op->args);
  if (status == mesh::ring_status::some_missing) return false;
  if (status == mesh::ring_status::something_else) {
    leave_fast_path();
    return true;
  }
  fast_op_.cancellation.reset();
  end_fast(*fast_op_.comm, *std::exchange(fast_op_.op, nullptr));
  return true;
}

/// The ring space that the fast path has freed is announced with the next write. No peer waits for
/// it meanwhile, unless more frames lie behind, and reading those announces it.
void engine::end_fast(comm_state& comm, detail::operation& op) {
  conclude(op);
  --comm.operations;
  --operations_;
  if (!protocol_.has_writers()) return;
  links_.write();
  update_idle();
}

/// Moves the fast path's operation, if any, to the slow path. Call it before doing anything else.
void engine::leave_fast_path() {
  if (fast_op_.op == nullptr) return;
  if (fast_op_.composed != nullptr) return begin_slow_composed();
  op_state& state = make_state(*fast_op_.comm, *std::exchange(fast_op_.op, nullptr),
                               std::move(fast_op_.cancellation));
  state.sent_ahead = true;
  begin_slow_path(state, signature_of(state.user.args, state.rank()), fast_op_.started);
}

/// A collective with a bad argument still takes its number, so that the other ranks fail it too.
void engine::fail_unstarted(op_state& state, const error& cause) {
  state.failure = core::on_rank(state.rank(), cause);
  if (is_collective(state.kind()))
    protocol_.begin_collective(state, *state.comm.ctx, {}, error(state.failure));
  links_.write();
  end(state);
}

bool engine::prepare_to_sleep() {
  if (failure_) return true;
  if (fast_op_.op != nullptr) {
    leave_fast_path();
    return false;  // The fast path has written nothing meanwhile, so a full poll comes first.
  }
  send_acks();
  // Any write may have been the one that emptied the send queues.
  if (linger_until_ && stage_ == stage::open && !protocol_.has_output()) linger_until_.reset();
  if (!busy() || is_behind()) return false;
  set_deadlines(core::clock::now(), deadlines_set_at_once);
  if (!awaiting_deadline_.empty()) return false;
  if (has_delivered()) next_check_ = {};
  return links_.prepare_to_sleep() && !protocol_.has_runnable() && !protocol_.has_remote_reads() &&
         (!backend_ || backend_->prepare_to_sleep());
}

void engine::run(op_state& state) {
  if (state.needs_backend) return offload(state);
  if (state.setup_needed > 0 && !is_set_up_for(state)) return;
  const detail::op_args& args = state.extras ? state.extras->table->gathering() : state.user.args;
  state.exposes = cpu::exposure_for(args, state.rank());
  try {
    state.algorithm =
        algorithms_.make(state.comm.facts, state.sig,
                         state.call.emplace(protocol_, state, pool_, args, state.sig.element()));
  } catch (const std::exception&) {
    return fail_with(state, std::current_exception());
  }
  state.algorithm.start();
  if (state.algorithm.done() && state.algorithm.thrown())
    return fail_with(state, state.algorithm.thrown());
  protocol_.send_check(state);
  if (state.algorithm.done()) protocol_.make_runnable(state);
}

bool engine::poll() {
  if (fast_op_.op != nullptr)
    return fast_op_.composed == nullptr ? poll_cpu_fast_path() : poll_composed_fast_path();
  if (failure_) return false;
  if (operations_ == 0) send_acks();
  // A frame that is read before its receive is posted must be copied, so runnable operations go
  // first.
  bool progress = false;
  if (!protocol_.has_runnable() || ++reads_skipped_ % 4 == 0) progress = links_.read();
  // Single-copy reads wait until there is nothing else to do, so that peers are not kept waiting.
  if (protocol_.has_remote_reads() &&
      ((!progress && !protocol_.has_runnable()) || ++remote_reads_skipped_ % 4 == 0)) {
    protocol_.read_remote();
    progress = true;
  }
  if (is_behind()) [[unlikely]] {
    protocol_.is_behind() ? protocol_.sweep() : sweep_comms();
    core::merge_freed_blocks();
    progress = true;
  }
  progress |= advance_runnable();
  if (backend_) progress |= poll_backend();
  progress |= links_.write();
  if (progress) update_idle();
  return progress;
}

bool engine::advance_runnable() {
  std::size_t work = 0;
  for (batch_is_full_ = false; work < batch_bytes && !batch_is_full_ && protocol_.has_runnable();) {
    auto& state = static_cast<op_state&>(protocol_.take_runnable());
    work += op_weight + std::max(state.user.args.in.count, state.user.args.out.count);
    advance(state);
  }
  return work > 0;
}

void engine::advance(op_state& state) {
  if (state.composed != nullptr) return advance_composed(state);
  if (state.ctx == nullptr) return end(state);
  if (state.offloaded) {
    if (state.setup_needed == 0 || is_set_up_for(state)) backend_->advance(*state.offloaded);
    return;
  }
  if (!state.call) {
    if (state.admitted) run(state);
    return;
  }
  state.call->advance();
  if (!state.algorithm.done()) return;
  if (state.algorithm.thrown()) return fail_with(state, state.algorithm.thrown());
  if (state.failure || !state.checked()) return;
  protocol_.finish(state);
  end(state);
}

/// An exception that may have left the protocol inconsistent, or a request dangling, fails the
/// engine.
void engine::fail_with(op_state& state, const std::exception_ptr& thrown) {
  core::rethrow_if_out_of_memory(thrown);
  if (state.call && state.call->has_dangling_request()) std::rethrow_exception(thrown);
  protocol_.fail(state,
                 core::within(fmt::format("on rank {}", state.rank()), core::to_error(thrown)));
}

void engine::tick(core::time_point now) {
  if (failure_) return;
  if (now >= next_check_) check_links(now);
  set_deadlines(now, deadlines_set_at_once);
  // At most one time slice's worth; the next slice takes more.
  for (int count = 0; count < 256 && !deadlines_.empty() && deadlines_.begin()->due <= now;
       ++count) {
    leave_fast_path();
    op_state& state = *deadlines_.begin();
    if (state.due >= state.deadline) {
      time_out(state);
      continue;
    }
    deadlines_.erase(deadlines_.begin());
    state.due = state.deadline;
    deadlines_.insert(state);
    if (state.call || state.offloaded) protocol_.query_status(state);
  }
  if (linger_until_ && now >= *linger_until_ && deadlines_.empty()) {
    linger_until_.reset();
    if (stage_ == stage::leaving) close_links();
  }
}

void engine::check_links(core::time_point now) {
  const bool draining = stage_ == stage::leaving || !delivering_.empty();
  check_interval_ = draining ? std::min(2 * check_interval_, max_drain_interval) : 1ms;
  next_check_ = now + check_interval_;
  links_.check();
  send_acks();
  // Dates the fast path's operation, however long other frames keep the loop awake.
  if (fast_op_.op != nullptr) fast_op_.started = std::min(fast_op_.started, now);
  // A run of fast-path operations reads only some links, and a run of fast-path sends reads none.
  if (fast_op_.op != nullptr ? !deadlines_.empty() : operations_ == 0) {
    leave_fast_path();
    read_outside_poll();
    links_.write();
  }
  advance_delivery(now);
  update_idle();
}

/// Reads the links, and does at once what cannot wait, since there may be no later `poll`.
bool engine::read_outside_poll() {
  if (!links_.read()) return false;
  if (gpu_) abort_gpu_groups();
  return true;
}

void engine::end(op_state& state) {
  if (state.offloaded && !may_end(state)) return;
  detail::operation& op = state.user;
  comm_state& comm = state.comm;
  const op_kind kind = state.kind();
  if (kind == op_kind::failed) end_watch(state);
  if (state.is_setup) end_setup_step(state);
  if (state.extras && state.extras->formed != nullptr) end_forming(state);
  if (state.composed != nullptr) end_composed(state);
  const bool is_sub_op = state.as_sub_op != nullptr;
  if (is_sub_op) {
    end_sub_op(*state.as_sub_op, state.failure);
  } else if (state.failure) {
    op.result = core::within(to_string(kind), state.failure);
  }
  if (state.cancellation) state.cancellation->target = nullptr;
  if (state.admitted) admit_next(comm);
  pool_.destroy(state);
  if (!is_sub_op) conclude(op);
  if (is_operation(kind)) {
    --operations_;
    if (--comm.operations == 0 && comm.closing) advance_closing(comm);
  }
  update_idle();
}

/// Admits the next queued collective in place of one that has ended.
void engine::admit_next(comm_state& comm) {
  if (comm.unadmitted.empty()) {
    --comm.running;
    return;
  }
  op_state& next = comm.unadmitted.front();
  comm.unadmitted.pop_front();
  next.admitted = true;
  protocol_.make_runnable(next);
}

bool engine::busy() const {
  if (failure_) return false;
  return operations_ > 0 || !deadlines_.empty() || linger_until_.has_value() ||
         protocol_.has_acks_due() || is_behind();
}

core::time_point engine::next_deadline() const {
  auto next = deadlines_.empty() ? linger_until_.value_or(core::never) : deadlines_.begin()->due;
  // An operation on the fast path is the only one, and does not poll the backend.
  if (backend_ && fast_op_.op == nullptr) next = std::min(next, backend_->next_poll());
  // Nothing signals that a socket has drained.
  const bool draining =
      !delivering_.empty() || (stage_ == stage::leaving && !protocol_.has_output());
  return draining ? std::min(next, next_check_) : next;
}

void engine::wake() {
  links_.wake();
  if (backend_) backend_->wake();
  next_check_ = {};  // A peer's death may be what ended the sleep.
}

void engine::stop() {
  if (failure_) return discard_ops();
  leave_fast_path();
  set_deadlines({});
  const auto left = [](const op_state& state) {
    return error(errc::closed, fmt::format("rank {} has left", state.rank()), {state.rank()});
  };
  // All are cancelled before any is waited for, since one may be queued behind another.
  if (backend_) backend_->collect_finished();
  for (op_state& state : deadlines_) {
    if (!state.offloaded) continue;
    protocol_.fail(state, left(state));
    backend_->cancel_and_release(*state.offloaded, false);
  }
  while (!deadlines_.empty()) fail_and_wait(*deadlines_.begin(), left(*deadlines_.begin()));
  while (!groups_.empty()) sweeping_.empty() ? close_tree(groups_.front()) : sweep_comms();
  close_links();
}

}  // namespace convene::comm
