// How the engine ends operations early: deadlines and cancellation.

#include <algorithm>

#include "comm/engine.hpp"
#include "core/failure.hpp"

namespace convene::comm {
namespace {

using namespace std::chrono_literals;
using detail::op_kind;

constexpr std::chrono::nanoseconds query_status_after = 50ms;

}  // namespace

std::shared_ptr<cancel_state> engine::connect_slot(asio::cancellation_slot& slot) {
  auto cancellation = std::make_shared<cancel_state>();
  slot.assign([weak = weak_from_this(), cancellation](asio::cancellation_type type) {
    const auto self = std::static_pointer_cast<engine>(weak.lock());
    if (!self || !detail::cancels(type)) return;
    if (!detail::is_dropping()) {
      return self->submit([e = self.get(), cancellation] {
        e->leave_fast_path();
        if (op_state* state = cancellation->target; state != nullptr && !e->failure_)
          e->cancel(*state, core::cancelled_by(state->rank()), cancel_mode::graceful);
      });
    }
    {
      const std::lock_guard lock(cancellation->upcall_mutex);
      cancellation->dropped = true;
    }
    self->submit_and_wait(
        [e = self.get(), held = cancellation.get()] { e->cancel_dropped(*held); });
  });
  return cancellation;
}

void engine::move_deadline(op_state& state, core::time_point deadline) {
  if (mesh::is_linked<in_awaiting_deadline>(state)) state.began = core::clock::now();
  mesh::unlink<in_awaiting_deadline>(state);
  static_cast<core::sorted_hook&>(state).unlink();
  state.due = state.deadline = deadline;
  deadlines_.insert(deadlines_.end(), state);
}

void engine::set_deadline(op_state& state, core::time_point now) {
  const auto usual = has_trait(state.kind(), detail::op_trait::untimed) ? forever : settings_.timeout;
  state.timeout = std::max(state.user.args.opts.timeout.value_or(usual), saturating_duration());
  state.began = now;
  state.deadline = core::after(now, state.timeout);
  state.due = is_collective(state.kind()) ? now + std::min(query_status_after, state.timeout / 2)
                                          : state.deadline;
  deadlines_.insert(deadlines_.end(), state);
}

void engine::set_deadlines(core::time_point now, std::size_t most) {
  for (; most > 0 && !awaiting_deadline_.empty(); --most) {
    set_deadline(awaiting_deadline_.front(), now);
    awaiting_deadline_.pop_front();
  }
}

/// Cancels a dropped `pending`'s operation, if still running, and waits until its buffers are free.
void engine::cancel_dropped(const cancel_state& cancellation) {
  leave_fast_path();
  if (cancellation.target == nullptr || failure_) return;
  cancel(*cancellation.target, core::cancelled_by(cancellation.target->rank()),
         gpu_ ? cancel_mode::graceful : cancel_mode::abort_and_wait);
  if (gpu_) await_gpu(cancellation);
}

std::vector<int> engine::late_ranks(op_state& state) {
  if (state.offloaded && state.offloaded->has_sent_done()) return state.offloaded->not_done();
  return state.awaits_setup() ? std::vector<int>() : awaited_by(state);
}

void engine::time_out(op_state& state) {
  std::string message =
      fmt::format("rank {} timed out after {}", state.rank(), core::name_duration(state.timeout));
  std::vector<int> ranks = late_ranks(state);
  if (state.awaits_setup()) {
    message += ", waiting for NCCL to initialise";
  } else if (!ranks.empty()) {
    message += ", waiting for " + core::name_ranks(ranks);
  } else if (state.offloaded) {
    message += state.offloaded->completion ? ", in the backend"
                                           : ", behind another operation for the backend";
  }
  fail_op(state, error(errc::timed_out, std::move(message), std::move(ranks)));
}

/// Fails the operation, unless it has just ended. It ends now, or when its backend releases it.
void engine::fail_op(op_state& state, const error& cause) {
  if (state.composed != nullptr) return fail_composed(state, cause, cancel_mode::abort);
  if (state.offloaded) backend_->collect_finished();
  if (state.kind() == op_kind::close) state.failure = cause;
  protocol_.fail(state, cause);
  links_.write();
  end(state);
}

/// Fails the operation and ends it now, even if that means waiting for its backend.
void engine::fail_and_wait(op_state& state, const error& cause) {
  if (state.composed != nullptr) return fail_composed(state, cause, cancel_mode::abort_and_wait);
  if (state.offloaded) {
    backend_->collect_finished();
    protocol_.fail(state, cause);
    links_.write();
    backend_->cancel_and_release(*state.offloaded, true);
  }
  fail_op(state, cause);
}

}  // namespace convene::comm
