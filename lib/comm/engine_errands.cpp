// The engine's running of errands, and of their steps.

#include <algorithm>

#include "comm/engine.hpp"
#include "comm/validate.hpp"
#include "core/failure.hpp"

namespace convene::comm {

void engine::dispose(std::unique_ptr<disposal> things) noexcept {
  // Once the context has gone, nothing would call it.
  if (executor()) complete(*things.release());
}

/// For an errand that tries only once. A link may give one frame at a time.
void engine::read_what_has_come() {
  const core::time_point until = core::clock::now() + std::chrono::microseconds(100);
  for (int reads = 0; read_outside_poll() && (++reads < 16 || core::clock::now() < until);)
    continue;
}

/// They are put off while operations follow each other closely, but for a millisecond at most.
void engine::flush_receipts() {
  settle_short_step();
  node_.send_receipts();
  links_.write();
  note_idleness();
}

/// Null if it has ended already.
job* engine::begin_errand(session& s, detail::operation& op,
                          std::shared_ptr<cancel_ticket>&& ticket) {
  job& j = make_errand(make_job(s, op, std::move(ticket)));
  if (!s.closing) return &j;
  call_off(j, s.has_been_closed(), force::none);
  return nullptr;
}

/// For a step of a composed operation that has been dropped, whose buffers may have gone. A
/// collective still opens, which touches none of them, so that the other ranks hear of its end.
void engine::cancel_at_start(session& s, detail::operation& op,
                             const std::function<errand::task(errand&)>& make) {
  job* const j = begin_errand(s, op, nullptr);
  if (j == nullptr) return;
  if (j->place) {
    j->task->script_ = make(*j->task);
    j->task->script_.start();
    if (j->task->script_.done()) return advance_errand(*j);
  }
  call_off(*j, core::cancelled_by(j->rank()), force::none);
}

/// As in a short step, the operation is alone, and becomes a job before anything else happens.
void engine::put_off(session& s, detail::operation& op, std::shared_ptr<cancel_ticket>&& ticket,
                     put_off_errand& later) {
  linger_until_.reset();
  ++operations_;
  ++s.operations;
  stepping_ = {&op, &s, std::move(ticket), core::never, &later};
}

bool engine::poll_shortcut() {
  const bool has_read = read_outside_poll();
  if (!links_.write() && !has_read) return false;
  const attempt outcome = node_is_quiet() ? stepping_.later->retry(node_) : attempt::needs_errand;
  if (outcome == attempt::needs_errand) {
    begin_put_off();
  } else if (outcome == attempt::done) {
    std::exchange(stepping_.later, nullptr)->destroy(pool_);
    stepping_.ticket.reset();
    end_without_job(*stepping_.owner, *std::exchange(stepping_.op, nullptr));
  }
  links_.write();
  return true;
}

void engine::begin_put_off() {
  auto [op, owner, ticket, started, later] = std::exchange(stepping_, {});
  --operations_;  // Its job counts from here on.
  --owner->operations;
  const auto destroy = [this](put_off_errand* used) { used->destroy(pool_); };
  const std::unique_ptr<put_off_errand, decltype(destroy)> make(later, destroy);
  run_errand(make_errand(make_job(*owner, *op, std::move(ticket)), started), *make);
  links_.write();
}

/// `started` is `never` if the clock has not been read.
job& engine::make_errand(job& j, core::time_point started) {
  j.task = &pool_.make<errand>(*this, j);
  linger_until_.reset();
  if (j.kind() == detail::op_kind::serve) {
    j.owner.watchers.push_back(j);
  } else {
    ++operations_;
    ++j.owner.operations;
  }
  if (j.as_step == nullptr && (j.user.args.opts.timeout || j.kind() == detail::op_kind::serve))
    started = core::clock::now();
  if (started != core::never) {
    schedule(j, started);
  } else {
    unscheduled_.push_back(j);
  }
  return j;
}

job& engine::make_step_job(session& s, step& begun) {
  job& j = make_job(s, begun, nullptr);
  j.as_step = &begun;
  begun.running = &j;
  return j;
}

void engine::begin_step(session& s, step& begun, step_terms terms) {
  job& j = make_step_job(s, begun);
  ++operations_;
  ++s.operations;
  mesh::signature sig = signature_of(begun.args, j.rank());
  if (terms.opening) {
    sig.flags |= mesh::signature::opening;
    sig.op = static_cast<std::uint8_t>(begun.parent.job_.kind());
  }
  j.delegated = gpu_ ? terms.prepared != nullptr : backend_ && !terms.control;
  if (const error cause = j.delegated ? backend_->check(begun.args, sig, j.rank()) : error())
    return refuse(j, cause);
  if (gpu_ && j.delegated) j.setup_needed = gpu_setup::steps;
  j.past_cache |= terms.past_cache;
  j.prepared = std::move(terms.prepared);
  if (!is_collective(j.kind())) j.via = begun.parent.line_;
  launch(j, sig, core::never);
}

std::shared_ptr<session> engine::open_inner(session& s) {
  auto inner = std::make_shared<session>(s.self);
  enrol(inner, node_.open(*s.lane, {.number = s.lane->started, .internal = true}));
  ++inner->operations;  // The errand's, so that closing `s` leaves it open between steps.
  return inner;
}

/// `j` may be gone when it returns.
void engine::advance_errand(job& j) {
  errand& e = *j.task;
  e.require_memory();
  if (const error cause = j.failure ? j.failure : e.trouble())
    return call_off(j, cause, force::none);
  if (e.away_ != nullptr) return;
  if (e.waiting_) std::exchange(e.waiting_, nullptr).resume();
  if (!e.script_.done()) return;
  e.require_memory();
  if (e.script_.thrown()) return call_off(j, core::to_error(e.script_.thrown()), force::none);
  if (e.running_.empty()) end(j);
}

/// Fails the errand and its steps. It ends now, or when the last of them does.
void engine::call_off(job& j, const error& cause, force how) {
  errand& e = *j.task;
  if (e.has_sent_all && !j.failure && awaits_outcome(j, cause, how)) return;
  if (!j.failure) j.failure = e.interruption_ ? e.interruption_ : cause;
  const error told = e.reword ? e.reword(j.failure) : j.failure;
  e.stop_listening();
  if (e.inner_) node_.abort(*e.inner_->lane, told);
  for (auto it = e.running_.begin(); it != e.running_.end();) halt(*(it++)->running, told, how);
  if (e.has_line()) node_.hang_up(e.release_line(), told);
  links_.write();
  if (e.running_.empty() && (e.away_ == nullptr || stopped())) return end(j);
  if (how != force::none) drop_deadline(j);
}

/// A failure now could be that of a transfer which has succeeded at the other end, and its retry
/// would be a duplicate. Returns whether the errand goes on, to find out.
bool engine::awaits_outcome(job& j, const error& cause, force how) {
  errand& e = *j.task;
  const core::time_point now = core::clock::now();
  // The answer may have come in time, while this loop was held up.
  if (how == force::eviction || (e.interruption_ && now >= j.deadline)) read_what_has_come();
  e.past_recall = e.line().finished;
  if (e.line().ended || how == force::eviction) return false;
  if (e.interruption_) return now < j.deadline;
  for (auto it = e.running_.begin(); it != e.running_.end();) halt(*(it++)->running, cause, how);
  if (!e.running_.empty() || e.failed_step_) return false;
  e.interruption_ = cause;
  move_deadline(j, now + errand::time_for_outcome);
  return true;
}

void engine::halt(job& j, const error& cause, force how) {
  if (j.task != nullptr) return call_off(j, cause, how);
  if (how == force::eviction) return evict(j, cause);
  if (how == force::interruption || j.bond != mesh::exchange::pledge::committed)
    interrupt(j, cause);
}

std::vector<int> engine::awaited_by(job& j) {
  if (j.task == nullptr) return j.home != nullptr ? node_.awaited(j) : std::vector<int>();
  const errand& e = *j.task;
  std::vector<int> ranks;
  for (const step& s : e.running_) std::ranges::copy(awaited_by(*s.running), back_inserter(ranks));
  if (e.has_line()) ranks.push_back(j.owner.ranks->rank_of(e.line().peer));
  if (core::is_linked<mesh::in_queue>(e.ear_) && e.ear_.peer != mesh::any_peer)
    ranks.push_back(j.owner.ranks->rank_of(e.ear_.peer));
  if (ranks.empty() && e.awaited) ranks = e.awaited();
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  return ranks;
}

void engine::end_errand(job& j) {
  errand& e = *j.task;
  e.stop_listening();
  if (e.has_line()) node_.hang_up(e.release_line(), {});
  if (j.failure && (e.past_recall || (e.has_succeeded && e.has_succeeded()))) j.failure = {};
  const std::shared_ptr<session> inner = std::move(e.inner_);
  pool_.destroy(*std::exchange(j.task, nullptr));
  if (inner) {
    inner->closing = true;
    --inner->operations;
    advance_closing(*inner);
  }
  if (j.kind() == detail::op_kind::serve && j.owner.closing && j.failure == errc::closed)
    j.failure = {};
  links_.write();
}

void engine::end_step(step& ended, const error& failure) {
  errand& e = ended.parent;
  ended.running = nullptr;
  ended.result = failure;
  core::unlink<errand>(ended);
  e.ended_.push_back(ended);
  if (failure && !ended.tolerated && !e.failed_step_) e.failed_step_ = failure;
  e.wake();
}

}  // namespace convene::comm
