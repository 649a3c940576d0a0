// The engine's ending of operations before their time: deadlines and cancellation.

#include <algorithm>

#include "comm/engine.hpp"
#include "core/failure.hpp"

namespace convene::comm {
namespace {

using namespace std::chrono_literals;
using detail::op_kind;

constexpr std::chrono::nanoseconds probe_after = 50ms;

constexpr bool has_default_timeout(op_kind kind) noexcept {
  const bool waits_for_a_peer = kind >= op_kind::send_bundle && kind <= op_kind::serve;
  return kind != op_kind::send && kind != op_kind::recv && kind != op_kind::failed &&
         !waits_for_a_peer;
}

}  // namespace

std::shared_ptr<cancel_ticket> engine::connect_ticket(asio::cancellation_slot& slot) {
  auto ticket = std::make_shared<cancel_ticket>();
  slot.assign([weak = weak_from_this(), ticket](asio::cancellation_type type) {
    const auto self = std::static_pointer_cast<engine>(weak.lock());
    if (!self || !detail::cancels(type)) return;
    if (!detail::is_abandoning()) {
      return self->submit([e = self.get(), ticket] {
        e->settle_short_step();
        if (job* j = ticket->target; j != nullptr && !e->failure_)
          e->halt(*j, core::cancelled_by(j->rank()), force::none);
      });
    }
    {
      const std::lock_guard lock(ticket->calling_out);
      ticket->abandoned = true;
    }
    self->submit_and_wait([e = self.get(), held = ticket.get()] { e->abandon(*held); });
  });
  return ticket;
}

void engine::move_deadline(job& j, core::time_point deadline) {
  if (mesh::is_linked<in_unscheduled>(j)) j.began = core::clock::now();
  mesh::unlink<in_unscheduled>(j);
  static_cast<core::sorted_hook&>(j).unlink();
  j.due = j.deadline = deadline;
  jobs_.insert(jobs_.end(), j);
}

void engine::schedule(job& j, core::time_point now) {
  const auto usual = has_default_timeout(j.kind()) ? settings_.timeout : forever;
  j.timeout = std::max(j.user.args.opts.timeout.value_or(usual), saturating_duration());
  j.began = now;
  j.deadline = core::after(now, j.timeout);
  j.due = is_collective(j.kind()) ? now + std::min(probe_after, j.timeout / 2) : j.deadline;
  jobs_.insert(jobs_.end(), j);
}

void engine::schedule_all(core::time_point now, std::size_t most) {
  for (; most > 0 && !unscheduled_.empty(); --most) {
    schedule(unscheduled_.front(), now);
    unscheduled_.pop_front();
  }
}

/// Cancels the ticket's job, if it has one, and returns once that has let go of its buffers.
void engine::abandon(const cancel_ticket& ticket) {
  settle_short_step();
  if (ticket.target == nullptr || failure_) return;
  halt(*ticket.target, core::cancelled_by(ticket.target->rank()),
       gpu_ ? force::none : force::eviction);
  if (gpu_) await_gpu(ticket);
}

std::vector<int> engine::late_ranks(job& j) {
  if (j.assigned && j.assigned->has_vouched()) return j.assigned->unvouched();
  return j.awaits_setup() ? std::vector<int>() : awaited_by(j);
}

void engine::expire(job& j) {
  std::string message =
      fmt::format("rank {} timed out after {}", j.rank(), core::name_duration(j.timeout));
  std::vector<int> ranks = late_ranks(j);
  if (j.awaits_setup()) {
    message += ", waiting for NCCL to initialise";
  } else if (!ranks.empty()) {
    message += ", waiting for " + core::name_ranks(ranks);
  } else if (j.assigned) {
    message +=
        j.assigned->handed ? ", in the backend" : ", behind another operation for the backend";
  }
  interrupt(j, error(errc::timed_out, std::move(message), std::move(ranks)));
}

/// Fails the job, unless it has just ended by itself. It ends now, or when its backend lets go.
void engine::interrupt(job& j, const error& cause) {
  if (j.task != nullptr) return call_off(j, cause, force::interruption);
  if (j.assigned) backend_->collect_finished();
  if (j.kind() == op_kind::close) j.failure = cause;
  node_.fail(j, cause);
  links_.write();
  end(j);
}

/// Ends the job now, even if that means waiting for its backend.
void engine::evict(job& j, const error& cause) {
  if (j.task != nullptr) return call_off(j, cause, force::eviction);
  if (j.assigned) {
    backend_->collect_finished();
    node_.fail(j, cause);
    links_.write();
    backend_->recall(*j.assigned, true);
  }
  interrupt(j, cause);
}

}  // namespace convene::comm
