#include "comm/comm_op.hpp"

#include <thread>

namespace convene::comm {
namespace {

namespace op_trait = detail::op_trait;

// A collective that has waited this long asks the other ranks whether they have started it, so that
// a timeout can name those that have not.
constexpr std::chrono::nanoseconds query_status_after = std::chrono::milliseconds(50);

// How long a dropped operation may hold its buffers, once its inputs are ready, before its group is
// aborted to release them. The time covers a healthy transfer of some GB.
constexpr auto grace_after_drop = std::chrono::milliseconds(200);
constexpr auto pause_after_drop = std::chrono::microseconds(50);

std::chrono::nanoseconds timeout_of(const op_start& start) noexcept {
  const detail::op_args& args = start.call.args;
  const bool untimed = has_trait(args.kind, op_trait::untimed);
  return args.opts.timeout.value_or(untimed ? forever : start.engine.settings.timeout);
}

}  // namespace

comm_op::comm_op(op_start&& start) noexcept
    : async::operation(timeout_of(start), std::move(start.cancellation)),
      engine(start.engine),
      protocol(engine.protocol),
      comm(start.comm),
      call(start.call),
      rank(comm.ranks->rank()),
      collective_number(comm.next_sequence(kind())),
      internal_(start.internal) {
  if (internal_ != nullptr) internal_->running = this;
  if (has_trait(kind(), op_trait::background)) {
    start.began = core::clock::now();
  } else {
    start.start_own_timeout();
    engine.comms.add_operation(comm);
  }
  engine.operations.add(*this, start.began);
}

void comm_op::advance() {
  if (ctx == nullptr) end();
}

void comm_op::fail_in_protocol(const error& cause) {
  protocol.operations.fail(*this, cause);
  end();
}

void comm_op::end() {
  on_end();
  const op_start ended{engine, comm, call, nullptr, internal_};
  const error outcome = std::move(failure);
  const bool counted = !has_trait(kind(), op_trait::background);
  if (internal_ != nullptr) internal_->running = nullptr;
  delete this;
  ended.complete(outcome);
  if (counted) ended.engine.comms.remove_operation(ended.comm);
}

bool comm_op::has_taken_effect() const noexcept {
  return point_to_point() && ctx == nullptr && !failure;
}

void comm_op::discard() noexcept {
  if (internal_ == nullptr && has_taken_effect()) engine.calls.conclude(call);
  delete this;
}

void comm_op::cancel(async::cancel_reason reason) {
  switch (reason) {
    case async::cancel_reason::requested:
      return fail(core::cancelled_by(rank), fail_mode::graceful);
    case async::cancel_reason::dropped:
      if (engine.offloader.has_gpu()) return release_gpu_buffers();
      return fail(core::cancelled_by(rank), fail_mode::abort_and_wait);
    case async::cancel_reason::timed_out:
      return fail(timeout_error(), fail_mode::abort);
    case async::cancel_reason::stopped:
      return fail(has_left(rank), fail_mode::abort_and_wait);
  }
}

/// Each round of queries has twice as long as the last, unless the deadline leaves less.
std::chrono::nanoseconds comm_op::soft_timeout() const noexcept {
  const int rounds = mesh::status_queries::rounds_for(comm.ranks->size());
  if (!is_collective(kind()) || query_round_ == rounds) return forever;
  return std::min(query_status_after * (1 << query_round_), timeout / (rounds + 1));
}

void comm_op::on_soft_timeout() {
  // If the loop has been held up, there may be time only for the last round.
  const bool is_late = deadline - core::clock::now() < timeout / 3;
  query_round_ = is_late ? mesh::status_queries::rounds_for(comm.ranks->size()) : query_round_ + 1;
  if (is_running()) protocol.queries.query(*this, query_round_);
}

std::optional<operation_record> comm_op::describe() const {
  if (internal_ != nullptr || call.args.internal) return std::nullopt;
  operation_record record =
      call.observed != nullptr ? call.observed->operation : comm::describe(comm, call);
  record.sequence = collective_number;
  return record;
}

std::vector<int> comm_op::waiting_for() {
  return ctx != nullptr ? protocol.operations.awaited(*this) : std::vector<int>();
}

error comm_op::timeout_error() {
  std::string message = fmt::format("rank {} {}", rank, timeout_text());
  std::vector<int> ranks = waiting_for();
  if (!ranks.empty()) {
    message += ", waiting for " + core::name_ranks(ranks);
  } else if (!obstacle().empty()) {
    message += fmt::format(", {}", obstacle());
  }
  return error(errc::timed_out, std::move(message), std::move(ranks));
}

/// Cancels a dropped operation, and blocks until the GPU has released its buffers. It keeps polling
/// the engine meanwhile, so that this world's peers do not have to wait for this rank.
void comm_op::release_gpu_buffers() {
  // Any step may delete the operation, which then clears `link->target`.
  const std::shared_ptr<detail::cancel_state> link = cancellation;
  comm::engine& loop = engine;
  fail(core::cancelled_by(rank), fail_mode::graceful);
  core::time_point abort_at = core::clock::now() + grace_after_drop;
  while (link->target != nullptr) {
    const backends::buffer_use held = try_release_buffers();
    if (held == backends::buffer_use::none) return;
    const core::time_point now = core::clock::now();
    // An abort cannot stop a kernel that is still queued behind the user's work on its input.
    if (held == backends::buffer_use::by_producer && abort_at != core::never)
      abort_at = now + grace_after_drop;
    if (now >= abort_at) {
      abort_at = core::never;
      loop.offloader.abort_blockers_later(comm);
      fail(core::cancelled_by(rank), fail_mode::abort);
    }
    if (!loop.step(now)) std::this_thread::sleep_for(pause_after_drop);
  }
}

}  // namespace convene::comm
