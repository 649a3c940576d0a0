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
  return kind != op_kind::send && kind != op_kind::recv && kind != op_kind::failed;
}

}  // namespace

void engine::schedule(job& j, core::time_point now) {
  const auto usual = has_default_timeout(j.kind()) ? settings_.timeout : forever;
  j.timeout = std::max(j.user.args.opts.timeout.value_or(usual), 0ns);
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

void engine::cancel(job& j, asio::cancellation_type type) {
  if (type == detail::abandon_buffers) return evict(j, core::cancelled_by(j.rank()));
  if (j.bond != mesh::exchange::pledge::committed) interrupt(j, core::cancelled_by(j.rank()));
}

void engine::expire(job& j) {
  std::string message =
      fmt::format("rank {} timed out after {}", j.rank(), core::name_duration(j.timeout));
  std::vector<int> ranks = j.home != nullptr ? node_.awaited(j) : std::vector<int>();
  const bool held = j.setup_needed > 0 && j.owner.root().setup->steps_done < j.setup_needed;
  if (held) ranks.clear();
  if (j.assigned && j.assigned->has_vouched()) ranks = j.assigned->unvouched();
  if (held) {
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
  if (j.assigned) backend_->collect_finished();
  if (j.kind() == op_kind::close) j.failure = cause;
  node_.fail(j, cause);
  links_.write();
  end(j);
}

/// Ends the job now, even if that means waiting for its backend.
void engine::evict(job& j, const error& cause) {
  if (j.assigned) {
    backend_->collect_finished();
    node_.fail(j, cause);
    links_.write();
    backend_->recall(*j.assigned, true);
  }
  interrupt(j, cause);
}

}  // namespace convene::comm
