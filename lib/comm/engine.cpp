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

// A communicator's collectives beyond this wait their turn, which bounds fibers and scratch. Every
// rank admits them in the same order, so the oldest is always running everywhere. Lanes have no
// common order, so each has its own count.
constexpr std::size_t max_running = 64;
constexpr auto max_drain_interval = 32ms;
constexpr std::size_t jobs_scheduled_at_once = 512;
// Small operations advance in batches, so that their frames share a system call.
constexpr std::size_t batch_bytes = std::size_t{64} << 10;
constexpr std::size_t job_weight = batch_bytes / 16;

/// Whether a communicator that is closing waits for it.
constexpr bool is_operation(op_kind kind) noexcept {
  return kind != op_kind::close && kind != op_kind::failed && kind != op_kind::serve;
}

}  // namespace

std::shared_ptr<engine> engine::create(const asio::any_io_executor& executor,
                                       const engine_settings& settings,
                                       std::shared_ptr<backend> mover,
                                       std::shared_ptr<link::local_hub> hub,
                                       std::span<const int> local_peers) {
  auto self = core::make_fork_safe<engine>(executor, settings);
  self->gpu_ = std::dynamic_pointer_cast<backends::device_backend>(mover);
  self->has_local_peers_ = local_peers.size() > 1;
  self->bind_to_process();
  self->attach(self->gpu_ || std::ssize(local_peers) < settings.size ? settings.spin : 0ns);
  self->add_links(
      link::make_local_transport(self->node_, std::move(hub), settings.rank, self->make_waker()),
      local_peers);
  if (mover) {
    if (!self->gpu_) self->backend_name_ = mover->name();
    self->backend_ = std::make_unique<backends::dispatcher>(std::move(mover), self->node_,
                                                            settings.id, self->make_waker());
    self->world_attachment_ = self->backend_->attach(settings.id, *self->node_.world().ranks);
  }
  return self;
}

engine::engine(const asio::any_io_executor& executor, const engine_settings& settings)
    : poller(executor),
      settings_(settings),
      node_(settings.rank, settings.size, mesh::limits::for_size(settings.size), pool_),
      links_(node_),
      short_step_(node_),
      link_names_(static_cast<std::size_t>(settings.size)) {}

engine::~engine() { unwatch_all(); }

void engine::add_links(std::unique_ptr<link::transport> transport, std::span<const int> peers) {
  const int fd = transport->descriptor();
  for (const int peer : peers) link_names_[static_cast<std::size_t>(peer)] = transport->name(peer);
  links_.add(std::move(transport), peers);
  if (fd >= 0) watch(fd);
}

void engine::start(const std::shared_ptr<session>& s, detail::operation& op,
                   asio::cancellation_slot slot) {
  if (stopped() || is_inherited()) return turn_away(op);
  std::shared_ptr<cancel_ticket> ticket = initiate(*s, op, slot);
  if (op.args.kind == op_kind::close) {
    return submit([this, s, &op, ticket = std::move(ticket)]() mutable {
      if (!take_on(*s, op)) return;
      job& j = make_job(*s, op, std::move(ticket));
      j.extras = std::make_unique<job_extras>();
      j.extras->closed = s;
      begin_close(j);
    });
  }
  // Its release is submitted later, and keeps the session until then.
  submit([this, owner = s.get(), &op, ticket = std::move(ticket),
          prepared = gpu_ ? prepare_for_gpu(*s, op) : nullptr]() mutable {
    begin(*owner, op, std::move(ticket), std::move(prepared));
  });
}

void engine::turn_away(detail::completion& call) const {
  if (stopped()) return call.destroy();
  call.result = error(errc::invalid_argument,
                      "the communicator belongs to the parent of this forked process");
  const auto destroy = [](detail::completion* uncalled) { uncalled->destroy(); };
  asio::post(executor(), [owned = std::unique_ptr<detail::completion, decltype(destroy)>(
                              &call)]() mutable { owned.release()->complete(); });
}

void engine::begin(session& s, detail::operation& op, std::shared_ptr<cancel_ticket>&& ticket,
                   std::shared_ptr<const backends::preparation>&& prepared) {
  if (!take_on(s, op)) return;
  if (op.args.kind == op_kind::failed) return begin_watch(make_job(s, op, std::move(ticket)));
  ++operations_;
  ++s.operations;
  if (s.closing) {
    job& j = make_job(s, op, std::move(ticket));
    j.failure = s.has_been_closed();
    return end(j);
  }
  linger_until_.reset();
  const int rank = s.ranks->rank();
  if (ticket && suits_backend(op.args.kind) && detail::was_abandoned(op))
    return refuse(make_job(s, op, std::move(ticket)), error(errc::cancelled));
  if (const error cause = validate(op.args, rank, s.ranks->size(), !backend_)) {
    return refuse(make_job(s, op, std::move(ticket)), cause);
  }
  const mesh::signature sig = signature_of(op.args, rank);
  if (prepared && prepared->refusal)
    return refuse(make_job(s, op, std::move(ticket)), prepared->refusal);
  const bool delegated = gpu_ ? prepared != nullptr : backend_ && suits_backend(sig.kind);
  if (const error cause = delegated ? backend_->check(op.args, sig, rank) : error()) {
    return refuse(make_job(s, op, std::move(ticket)), cause);
  }
  const auto started = op.args.opts.timeout ? core::clock::now() : core::never;
  const detail::request& args = op.args;
  if (args.kind == op_kind::send && !delegated && short_step_.send(*s.lane, args, sig)) {
    end_without_job(s, op);
  } else if (operations_ == 1 && !delegated && node_is_quiet() &&
             short_step_.start(*s.lane, s.facts, args, sig)) {
    stepping_ = {&op, &s, std::move(ticket), started};
  } else {
    job& j = make_job(s, op, std::move(ticket));
    j.delegated = delegated;
    if (gpu_ && (delegated || sig.kind == op_kind::barrier)) j.setup_needed = gpu_setup::steps;
    j.prepared = std::move(prepared);
    launch(j, sig, started);
  }
  links_.write();
}

job& engine::make_job(session& s, detail::operation& op, std::shared_ptr<cancel_ticket>&& ticket) {
  job& j = pool_.make<job>(s, op, std::move(ticket));
  all_jobs_.push_back(j);
  if (j.ticket) j.ticket->target = &j;
  j.place = place_of(s, op.args.kind);
  j.past_cache = op.args.in.bytes() + op.args.out.bytes() > kernels::cached_bytes;
  return j;
}

/// `started` is `never` if the clock has not been read.
void engine::launch(job& j, const mesh::signature& sig, core::time_point started) {
  if (j.kind() == op_kind::split || j.kind() == op_kind::shrink) begin_forming(j);
  if (is_collective(j.kind())) {
    begin_collective(j, sig);
  } else if (j.kind() != op_kind::shrink) {
    begin_transfer(j, sig);
  }
  if (started != core::never) {
    schedule(j, started);
  } else {
    unscheduled_.push_back(j);
  }
}

void engine::begin_collective(job& j, const mesh::signature& sig) {
  session& s = j.owner;
  node_.begin_collective(j, *s.lane, sig);
  if (j.failure) return;
  if (s.running == max_running) return s.unadmitted.push_back(j);
  j.admitted = true;
  ++s.running;
  run(j);
}

void engine::begin_transfer(job& j, const mesh::signature& sig) {
  const detail::request& args = j.user.args;
  if (j.via != nullptr) {
    node_.begin_on_line(j, *j.via, sig);
  } else {
    node_.begin_point_to_point(j, *j.owner.lane, sig, args.peer, args.opts.tag);
  }
  if (j.delegated) {
    if (!j.failure) delegate(j);
  } else if (j.kind() == op_kind::send) {
    node_.send(j, j.own, args.peer, {args.in.data, args.in.bytes()});
  } else {
    node_.receive(j, j.own, args.peer, {args.out.data, args.out.bytes()});
  }
}

bool engine::poll_short_step() {
  const auto outlook = short_step_.try_finish(*stepping_.owner->lane, stepping_.op->args);
  if (outlook == mesh::outlook::some_missing) return false;
  if (outlook == mesh::outlook::something_else) {
    settle_short_step();
    return true;
  }
  stepping_.ticket.reset();
  end_without_job(*stepping_.owner, *std::exchange(stepping_.op, nullptr));
  return true;
}

/// The room that a short step has made in the rings is announced with the next write. Nobody waits
/// for it meanwhile, unless more frames lie behind, and to read those is to announce it.
void engine::end_without_job(session& s, detail::operation& op) {
  conclude(op);
  --s.operations;
  --operations_;
  if (!node_.has_writers()) return;
  links_.write();
  note_idleness();
}

/// Makes an ordinary job of the short step, if there is one, so that anything may happen next.
void engine::settle_short_step() {
  if (stepping_.op == nullptr) return;
  if (stepping_.later != nullptr) return begin_put_off();
  job& j = make_job(*stepping_.owner, *std::exchange(stepping_.op, nullptr),
                    std::move(stepping_.ticket));
  j.sent_ahead = true;
  launch(j, signature_of(j.user.args, j.rank()), stepping_.started);
}

/// A collective with a bad argument still takes its number, so that the other ranks fail it too.
void engine::refuse(job& j, const error& cause) {
  j.failure = core::on_rank(j.rank(), cause);
  if (is_collective(j.kind())) node_.begin_collective(j, *j.owner.lane, {}, error(j.failure));
  links_.write();
  end(j);
}

bool engine::prepare_to_sleep() {
  if (failure_) return true;
  if (stepping_.op != nullptr) {
    settle_short_step();
    return false;  // It has written nothing meanwhile, so an ordinary poll must come first.
  }
  send_receipts();
  // Any write may have been the one that emptied the outboxes.
  if (linger_until_ && stage_ == stage::open && !node_.has_output()) linger_until_.reset();
  if (!busy() || is_behind()) return false;
  schedule_all(core::clock::now(), jobs_scheduled_at_once);
  if (!unscheduled_.empty()) return false;
  if (has_delivered()) next_check_ = {};
  return links_.prepare_to_sleep() && !node_.has_ready() && !node_.has_loans() &&
         (!backend_ || backend_->prepare_to_sleep());
}

void engine::run(job& j) {
  if (j.delegated) return delegate(j);
  if (j.setup_needed > 0 && !is_set_up_for(j)) return;
  const detail::request& args = j.extras ? j.extras->table->gathering() : j.user.args;
  j.lends = cpu::lending_for(args, j.rank());
  try {
    j.algorithm = algorithms_.make(j.owner.facts, j.sig,
                                   j.call.emplace(node_, j, pool_, args, j.sig.element()));
  } catch (const std::exception&) {
    return fail_with(j, std::current_exception());
  }
  j.algorithm.start();
  if (j.algorithm.done() && j.algorithm.thrown()) return fail_with(j, j.algorithm.thrown());
  node_.close_ring(j);
  if (j.algorithm.done()) node_.make_ready(j);
}

bool engine::poll() {
  if (stepping_.op != nullptr)
    return stepping_.later == nullptr ? poll_short_step() : poll_shortcut();
  if (failure_) return false;
  if (operations_ == 0) send_receipts();
  // A frame that is read before its receive has been posted must be copied, so jobs go first.
  bool progress = false;
  if (!node_.has_ready() || ++reads_put_off_ % 4 == 0) progress = links_.read();
  // A loan is read only when nothing else is to be done here, so that peers are not kept waiting.
  if (node_.has_loans() && ((!progress && !node_.has_ready()) || ++loans_put_off_ % 4 == 0)) {
    node_.read_loan();
    progress = true;
  }
  if (is_behind()) [[unlikely]] {
    node_.is_behind() ? node_.sweep() : sweep_sessions();
    core::merge_freed_blocks();
    progress = true;
  }
  progress |= advance_jobs();
  if (backend_) progress |= poll_backend();
  progress |= links_.write();
  if (progress) note_idleness();
  return progress;
}

bool engine::advance_jobs() {
  std::size_t work = 0;
  for (batch_is_full_ = false; work < batch_bytes && !batch_is_full_ && node_.has_ready();) {
    job& j = static_cast<job&>(node_.take_ready());
    work += job_weight + std::max(j.user.args.in.count, j.user.args.out.count);
    advance(j);
  }
  return work > 0;
}

void engine::advance(job& j) {
  if (j.task != nullptr) return advance_errand(j);
  if (j.home == nullptr) return end(j);
  if (j.assigned) {
    if (j.setup_needed == 0 || is_set_up_for(j)) backend_->advance(*j.assigned);
    return;
  }
  if (!j.call) {
    if (j.admitted) run(j);
    return;
  }
  j.call->advance();
  if (!j.algorithm.done()) return;
  if (j.algorithm.thrown()) return fail_with(j, j.algorithm.thrown());
  if (j.failure || !j.checked()) return;
  node_.finish(j);
  end(j);
}

/// An exception that has passed through the node, or has torn a call, fails the whole engine.
void engine::fail_with(job& j, const std::exception_ptr& thrown) {
  core::rethrow_if_out_of_memory(thrown);
  if (j.call && j.call->torn()) std::rethrow_exception(thrown);
  node_.fail(j, core::within(fmt::format("on rank {}", j.rank()), core::to_error(thrown)));
}

void engine::tick(core::time_point now) {
  if (failure_) return;
  if (now >= next_check_) check_links(now);
  schedule_all(now, jobs_scheduled_at_once);
  // A turn's worth; the next turn takes more.
  for (int count = 0; count < 256 && !jobs_.empty() && jobs_.begin()->due <= now; ++count) {
    settle_short_step();
    job& j = *jobs_.begin();
    if (j.due >= j.deadline) {
      expire(j);
      continue;
    }
    jobs_.erase(jobs_.begin());
    j.due = j.deadline;
    jobs_.insert(j);
    if (j.call || j.assigned) node_.probe(j);
  }
  if (linger_until_ && now >= *linger_until_ && jobs_.empty()) {
    linger_until_.reset();
    if (stage_ == stage::leaving) close_links();
  }
}

void engine::check_links(core::time_point now) {
  const bool draining = stage_ == stage::leaving || !delivering_.empty();
  check_interval_ = draining ? std::min(2 * check_interval_, max_drain_interval) : 1ms;
  next_check_ = now + check_interval_;
  links_.check();
  send_receipts();
  // So that its age is known, however long other frames keep the loop awake.
  if (stepping_.op != nullptr) stepping_.started = std::min(stepping_.started, now);
  // A stream of short steps reads only some links, and one of short sends reads none.
  if (stepping_.op != nullptr ? !jobs_.empty() : operations_ == 0) {
    settle_short_step();
    read_outside_poll();
    links_.write();
  }
  advance_delivery(now);
  note_idleness();
}

/// No `poll` may follow, so this does what cannot wait for one.
bool engine::read_outside_poll() {
  if (!links_.read()) return false;
  if (gpu_) abandon_broken_groups();
  return true;
}

void engine::end(job& j) {
  if (j.assigned && !may_end(j)) return;
  detail::operation& op = j.user;
  session& s = j.owner;
  const op_kind kind = j.kind();
  if (kind == op_kind::failed) end_watch(j);
  if (j.is_setup) end_setup_step(j);
  if (j.extras && j.extras->formed != nullptr) end_forming(j);
  if (j.task != nullptr) end_errand(j);
  const bool is_step = j.as_step != nullptr;
  if (is_step) {
    end_step(*j.as_step, j.failure);
  } else if (j.failure) {
    op.result = core::within(to_string(kind), j.failure);
  }
  if (j.ticket) j.ticket->target = nullptr;
  if (j.admitted) admit_next(s);
  pool_.destroy(j);
  if (!is_step) conclude(op);
  if (is_operation(kind)) {
    --operations_;
    if (--s.operations == 0 && s.closing) advance_closing(s);
  }
  note_idleness();
}

/// In place of a collective that has ended.
void engine::admit_next(session& s) {
  if (s.unadmitted.empty()) {
    --s.running;
    return;
  }
  job& next = s.unadmitted.front();
  s.unadmitted.pop_front();
  next.admitted = true;
  node_.make_ready(next);
}

bool engine::busy() const {
  if (failure_) return false;
  return operations_ > 0 || !jobs_.empty() || linger_until_.has_value() || node_.owes_receipts() ||
         is_behind();
}

core::time_point engine::next_deadline() const {
  auto next = jobs_.empty() ? linger_until_.value_or(core::never) : jobs_.begin()->due;
  // A short step is alone, and does not poll the backend.
  if (backend_ && stepping_.op == nullptr) next = std::min(next, backend_->next_poll());
  // Nothing signals that a socket has drained.
  const bool draining = !delivering_.empty() || (stage_ == stage::leaving && !node_.has_output());
  return draining ? std::min(next, next_check_) : next;
}

void engine::wake() {
  links_.wake();
  if (backend_) backend_->wake();
  next_check_ = {};  // A peer's death may be what ended the sleep.
}

void engine::stop() {
  if (failure_) return discard_jobs();
  settle_short_step();
  schedule_all({});
  const auto left = [](const job& j) {
    return error(errc::closed, fmt::format("rank {} has left", j.rank()), {j.rank()});
  };
  // All are cancelled before any is waited for, since one may be queued behind another.
  if (backend_) backend_->collect_finished();
  for (job& j : jobs_) {
    if (!j.assigned) continue;
    node_.fail(j, left(j));
    backend_->recall(*j.assigned, false);
  }
  while (!jobs_.empty()) evict(*jobs_.begin(), left(*jobs_.begin()));
  while (!groups_.empty()) sweeping_.empty() ? close_family(groups_.front()) : sweep_sessions();
  close_links();
}

}  // namespace convene::comm
