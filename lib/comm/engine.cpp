#include "comm/engine.hpp"

#include <algorithm>

#include "comm/validate.hpp"
#include "core/failure.hpp"

namespace convene::comm {
namespace {

using namespace std::chrono_literals;
using detail::op_kind;

constexpr std::uint64_t world_lane = 0;
// Collectives beyond this wait their turn, which bounds fibers and scratch. Every rank admits them
// in the same order, so the oldest is always running everywhere.
constexpr std::size_t max_running = 64;
constexpr std::chrono::nanoseconds probe_after = 50ms;
constexpr auto max_drain_interval = 32ms;
// Small operations advance in batches, so that their frames share a system call.
constexpr std::size_t batch_bytes = std::size_t{64} << 10;
constexpr std::size_t job_weight = batch_bytes / 16;

}  // namespace

std::shared_ptr<engine> engine::create(const asio::any_io_executor& executor,
                                       const engine_settings& settings,
                                       std::shared_ptr<link::local_hub> hub,
                                       std::span<const int> local_peers) {
  auto self = std::make_shared<engine>(executor, settings);
  self->attach(std::ssize(local_peers) < self->size());
  self->add_links(
      link::make_local_transport(self->node_, std::move(hub), self->rank(), self->make_waker()),
      local_peers);
  return self;
}

engine::engine(const asio::any_io_executor& executor, const engine_settings& settings)
    : poller(executor),
      settings_(settings),
      node_(rank(), size(), mesh::node::budget_for(size()), pool_),
      lane_(&node_.open(world_lane)),
      links_(node_),
      short_step_(node_),
      group_{.size = settings.size, .preference = settings.algorithm} {}

engine::~engine() { unwatch_all(); }

void engine::add_links(std::unique_ptr<link::transport> transport, std::span<const int> peers) {
  const int fd = transport->descriptor();
  links_.add(std::move(transport), peers);
  if (fd >= 0) watch(fd);
}

void engine::start(detail::operation& op, asio::cancellation_slot slot) {
  if (stopped()) return op.destroy();
  std::shared_ptr<cancel_ticket> ticket;
  if (slot.is_connected()) {
    ticket = std::make_shared<cancel_ticket>();
    slot.assign([weak = weak_from_this(), ticket](asio::cancellation_type type) {
      const auto self = std::static_pointer_cast<engine>(weak.lock());
      if (!self || !detail::cancels(type)) return;
      const auto work = [e = self.get(), ticket] {
        e->settle_short_step();
        if (ticket->target != nullptr) e->cancel(*ticket->target);
      };
      type == detail::abandon_buffers ? self->submit_and_wait(work) : self->submit(work);
    });
  }
  submit([this, &op, ticket = std::move(ticket)]() mutable { begin(op, std::move(ticket)); });
}

void engine::release() {
  submit([this] {
    if (stage_ == stage::open) stage_ = stage::closing;
    advance_closing();
  });
}

void engine::begin(detail::operation& op, std::shared_ptr<cancel_ticket>&& ticket) {
  settle_short_step();
  if (op.args.kind == op_kind::close) return begin_close(make_job(op, std::move(ticket)));

  ++operations_;
  if (stage_ != stage::open) {
    job& j = make_job(op, std::move(ticket));
    j.failure = error(errc::closed, "the communicator has been closed", {rank()});
    return end(j);
  }
  linger_until_.reset();
  if (const error cause = validate(op.args, rank(), size())) {
    return refuse(make_job(op, std::move(ticket)), cause);
  }
  const mesh::signature sig = signature_of(op.args, rank());
  const auto started = op.args.opts.timeout ? core::clock::now() : core::never;
  if (operations_ == 1 && is_collective(sig.kind) &&
      short_step_.start(*lane_, op.args, sig, cpu::choose(group_, sig))) {
    stepping_ = {&op, std::move(ticket), started};
  } else {
    launch(make_job(op, std::move(ticket)), sig, started);
  }
  links_.write();
}

job& engine::make_job(detail::operation& op, std::shared_ptr<cancel_ticket>&& ticket) {
  job& j = pool_.make<job>(op, std::move(ticket));
  if (j.ticket) j.ticket->target = &j;
  return j;
}

/// `started` is `never` if the clock has not been read.
void engine::launch(job& j, const mesh::signature& sig, core::time_point started) {
  if (!is_collective(j.kind())) {
    begin_transfer(j, sig);
  } else {
    node_.begin_collective(j, *lane_, sig);
    if (running_ < max_running && unadmitted_.empty()) {
      run(j);
    } else {
      unadmitted_.push_back(j);
    }
  }
  if (started != core::never) {
    schedule(j, started);
  } else {
    unscheduled_.push_back(j);
  }
}

void engine::begin_close(job& j) {
  if (stage_ == stage::closed) return end(j);
  if (stage_ == stage::open) stage_ = stage::closing;
  closers_.push_back(j);
  schedule(j, core::clock::now());
  advance_closing();
}

bool engine::poll_short_step() {
  const auto outlook = short_step_.try_finish(*lane_, stepping_.op->args);
  if (outlook == mesh::node::outlook::some_missing) return false;
  if (outlook == mesh::node::outlook::something_else) {
    settle_short_step();
    return true;
  }
  complete(*std::exchange(stepping_.op, nullptr));
  stepping_.ticket.reset();
  --operations_;
  links_.write();
  note_idleness();
  return true;
}

/// Makes an ordinary job of the short step, if there is one, so that anything may happen next.
void engine::settle_short_step() {
  if (stepping_.op == nullptr) return;
  job& j = make_job(*std::exchange(stepping_.op, nullptr), std::move(stepping_.ticket));
  j.sent_ahead = true;
  launch(j, signature_of(j.user.args, rank()), stepping_.started);
}

void engine::begin_transfer(job& j, const mesh::signature& sig) {
  const detail::request& args = j.user.args;
  node_.begin_point_to_point(j, *lane_, sig, args.peer, args.opts.tag);
  if (j.kind() == op_kind::send) {
    node_.send(j, j.own, args.peer, {args.in.data, args.in.bytes()});
  } else {
    node_.receive(j, j.own, args.peer, {args.out.data, args.out.bytes()});
  }
}

/// A collective with a bad argument still takes its number, so that the other ranks fail it too.
void engine::refuse(job& j, const error& cause) {
  j.failure = error(cause.code(), fmt::format("on rank {}, {}", rank(), cause.message()), {rank()});
  if (is_collective(j.kind())) node_.begin_collective(j, *lane_, {}, error(j.failure));
  links_.write();
  end(j);
}

void engine::schedule(job& j, core::time_point now) {
  const bool transfer = j.kind() == op_kind::send || j.kind() == op_kind::recv;
  j.timeout =
      std::max(j.user.args.opts.timeout.value_or(transfer ? forever : settings_.timeout), 0ns);
  j.deadline = core::after(now, j.timeout);
  j.due = is_collective(j.kind()) ? now + std::min(probe_after, j.timeout / 2) : j.deadline;
  jobs_.insert(jobs_.end(), j);
}

void engine::schedule_all(core::time_point now) {
  while (!unscheduled_.empty()) {
    schedule(unscheduled_.front(), now);
    unscheduled_.pop_front();
  }
}

bool engine::prepare_to_sleep() {
  settle_short_step();
  schedule_all(core::clock::now());
  return links_.prepare_to_sleep() && !node_.has_ready();
}

void engine::run(job& j) {
  if (j.failure) return;
  ++running_;
  const auto type =
      j.sig.type == mesh::signature::any_dtype ? dtype::uint8 : static_cast<dtype>(j.sig.type);
  try {
    j.algorithm = algorithms_.make(cpu::choose(group_, j.sig),
                                   j.call.emplace(node_, j, pool_, j.user.args, type));
  } catch (const std::exception&) {
    return fail_with(j, std::current_exception());
  }
  j.algorithm.start();
  node_.close_ring(j);
  if (j.algorithm.done()) node_.make_ready(j);
}

bool engine::poll() {
  if (stepping_.op != nullptr) return poll_short_step();
  // A frame that is read before its receive has been posted must be copied, so jobs go first.
  bool progress = false;
  if (!node_.has_ready() || ++reads_put_off_ % 4 == 0) progress = links_.read();
  progress |= advance_jobs();
  progress |= links_.write();
  if (progress && operations_ == 0) note_idleness();
  return progress;
}

bool engine::advance_jobs() {
  std::size_t work = 0;
  while (work < batch_bytes) {
    job* j = nullptr;
    if (running_ < max_running && !unadmitted_.empty()) {
      j = &unadmitted_.front();
      unadmitted_.pop_front();
    } else if (node_.has_ready()) {
      j = &static_cast<job&>(node_.take_ready());
    } else {
      break;
    }
    work += job_weight + std::max(j->user.args.in.count, j->user.args.out.count);
    advance(*j);
  }
  return work > 0;
}

void engine::advance(job& j) {
  if (j.home == nullptr) return end(j);
  if (!j.call) {
    if (!mesh::is_linked<in_admission>(j)) run(j);
    return;
  }
  j.call->advance();
  if (!j.algorithm.done() || j.failure) return;
  if (j.algorithm.thrown()) return fail_with(j, j.algorithm.thrown());
  if (!j.checked()) return;
  node_.finish(j);
  end(j);
}

void engine::fail_with(job& j, const std::exception_ptr& thrown) {
  node_.fail(j, core::within(fmt::format("on rank {}", rank()), core::to_error(thrown)));
}

void engine::tick(core::time_point now) {
  if (now >= next_check_) {
    if (stage_ == stage::leaving)
      check_interval_ = std::min(2 * check_interval_, max_drain_interval);
    next_check_ = now + check_interval_;
    links_.check();
    if (operations_ == 0) note_idleness();
  }
  schedule_all(now);
  // A turn's worth; the next turn takes more.
  for (int count = 0; count < 256 && !jobs_.empty() && jobs_.begin()->due <= now; ++count) {
    job& j = *jobs_.begin();
    if (j.due >= j.deadline) {
      expire(j);
      continue;
    }
    jobs_.erase(jobs_.begin());
    j.due = j.deadline;
    jobs_.insert(j);
    if (j.call) node_.probe(j);
  }
  if (linger_until_ && now >= *linger_until_ && jobs_.empty()) {
    linger_until_.reset();
    if (stage_ == stage::leaving) close_links();
  }
}

void engine::cancel(job& j) {
  interrupt(j, error(errc::cancelled, fmt::format("cancelled by rank {}", rank()), {rank()}));
}

void engine::expire(job& j) {
  std::string message =
      fmt::format("rank {} timed out after {}", rank(), core::name_duration(j.timeout));
  std::vector<int> ranks = j.home != nullptr ? node_.awaited(j) : std::vector<int>();
  if (!ranks.empty()) message += ", waiting for " + core::name_ranks(ranks);
  interrupt(j, error(errc::timed_out, std::move(message), std::move(ranks)));
}

/// Ends the job now, unless it has just ended by itself.
void engine::interrupt(job& j, const error& cause) {
  if (j.kind() == op_kind::close) j.failure = cause;
  node_.fail(j, cause);
  links_.write();
  end(j);
}

void engine::end(job& j) {
  detail::operation& op = j.user;
  if (j.failure) op.result = core::within(to_string(j.kind()), j.failure);
  if (j.ticket) j.ticket->target = nullptr;
  if (j.call) --running_;
  const bool was_operation = j.kind() != op_kind::close;
  pool_.destroy(j);
  complete(op);
  if (was_operation && --operations_ == 0) note_idleness();
}

/// With no operation left, what remains to do is to deliver notices, and perhaps to leave.
void engine::note_idleness() {
  if (stage_ != stage::open) return advance_closing();
  if (!node_.has_output()) {
    linger_until_.reset();
  } else if (!linger_until_) {
    linger_until_ = core::after(core::clock::now(), settings_.liveness);
  }
}

void engine::advance_closing() {
  if (stage_ == stage::closing && operations_ == 0) {
    stage_ = stage::leaving;
    linger_until_ = core::after(core::clock::now(), settings_.liveness);
    node_.leave(*std::exchange(lane_, nullptr));
    links_.write();
  }
  if (stage_ == stage::leaving && !node_.has_output() && links_.drained()) close_links();
}

void engine::close_links() {
  stage_ = stage::closed;
  linger_until_.reset();
  unwatch_all();
  links_.clear();
  while (!closers_.empty()) end(closers_.front());
}

bool engine::busy() const {
  return operations_ > 0 || !closers_.empty() || linger_until_.has_value();
}

core::time_point engine::next_deadline() const {
  const auto next = jobs_.empty() ? linger_until_.value_or(core::never) : jobs_.begin()->due;
  // Nothing signals that a socket has drained.
  return stage_ == stage::leaving && !node_.has_output() ? std::min(next, next_check_) : next;
}

void engine::wake() {
  links_.wake();
  next_check_ = {};  // A peer's death may be what ended the sleep.
}

void engine::stop() {
  const error cause(errc::closed, fmt::format("rank {} has left", rank()), {rank()});
  if (stage_ == stage::open) stage_ = stage::closing;
  settle_short_step();
  schedule_all({});
  while (!jobs_.empty()) interrupt(*jobs_.begin(), cause);
  advance_closing();
  close_links();
}

}  // namespace convene::comm
