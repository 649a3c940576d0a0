#include "comm/fast_slot.hpp"

#include "comm/start.hpp"
#include "comm/validate.hpp"

namespace convene::comm {
namespace {

// A call that has waited this long moves to the slow path. The fast path would save it little, and
// a long `config::spin` would keep it from timing out.
constexpr auto longest_stay = std::chrono::milliseconds(1);

}  // namespace

bool fast_slot::try_take(op_start& start, const mesh::signature& sig) {
  const detail::op_args& args = start.call.args;
  if (args.extras->layouts.any() || args.peer == any_rank) return false;
  mesh::context& ctx = *start.comm.ctx;
  if (args.kind == detail::op_kind::send && direct_.send(ctx, args, sig)) {
    start.engine.calls.conclude(start.call);
    return true;
  }
  if (!start.engine.is_clear() || !direct_.start(ctx, start.comm.facts, args, sig)) return false;
  start.start_own_timeout();
  call_.emplace(std::move(start));
  return true;
}

bool fast_slot::poll() {
  if (retry_) return poll_composed();
  const mesh::ring_status status = direct_.try_finish(*call_->comm.ctx, call_->call.args);
  if (status == mesh::ring_status::some_missing) return false;
  status == mesh::ring_status::all_here ? complete() : take_slow_path();
  return true;
}

bool fast_slot::poll_composed() {
  engine& loop = call_->engine;
  const bool has_read = loop.links.read();
  if (!loop.links.write() && !has_read) return false;
  const fast_result result = loop.is_clear() ? retry_->retry() : fast_result::needs_slow_path;
  if (result == fast_result::done) complete();
  if (result == fast_result::needs_slow_path) take_slow_path();
  return true;
}

void fast_slot::complete() noexcept {
  call_->engine.calls.conclude(call_->call);
  discard();
}

void fast_slot::take_slow_path() {
  op_start start = std::move(*call_);
  const std::unique_ptr<fast_retry> composed = std::move(retry_);
  call_.reset();
  if (composed) return composed->take_slow_path(std::move(start));
  const mesh::signature sig = signature_of(start.call.args, start.comm.ranks->rank());
  start_data_op(std::move(start), sig, {.sent_ahead = true});
}

bool fast_slot::may_stay(core::time_point now) noexcept {
  if (!is_taken()) return false;
  call_->began = std::min(call_->began, now);
  return now - call_->began < longest_stay;
}

}  // namespace convene::comm
