#include "comm/composed_op.hpp"

#include <algorithm>

#include "comm/start.hpp"
#include "comm/upcall.hpp"
#include "comm/validate.hpp"
#include "core/sorted_set.hpp"

namespace convene::comm {
namespace {

// About 100 µs of copying into pages that have yet to be touched.
constexpr std::size_t cost_per_slice = std::size_t{256} << 10;

/// The call of an operation from `detach`. It has no handler, and deletes itself.
class detached_call final : public detail::comm_call {
 public:
  detached_call(detail::op_kind kind, const options& opts) noexcept
      : comm_call(detail::op_args(kind, {}, {}, 0, opts)) {
    args.internal = true;
  }

  void complete() override { delete this; }
  void destroy() noexcept override { delete this; }
};

}  // namespace

void sub_op::on_end(const error& failure) {
  result = failure;
  core::unlink<composed_op>(*this);
  parent_.ended_.push_back(*this);
  if (failure && !tolerated && !parent_.step_failure_) parent_.step_failure_ = failure;
  parent_.wake();
}

composed_op& composed_op::create(op_start&& start) {
  core::pool& memory = start.engine.pool;
  return *new (memory) composed_op(std::move(start));
}

composed_op::composed_op(op_start&& start) noexcept
    : comm_op(std::move(start)),
      pool(engine.pool),
      opts(call.args.opts),
      size(comm.ranks->size()),
      stream(engine, comm, *this) {
  if (has_trait(kind(), detail::op_trait::background)) comm.watchers.push_back(*this);
}

composed_op::~composed_op() {
  body_ = {};
  while (!ended_.empty()) retire(ended_.front());
  while (!running_.empty()) retire(running_.front());  // Only when the engine has failed.
  if (kept_) disposal::post(engine, std::move(kept_));
}

void composed_op::refuse(const body_maker& make) {
  if (comm.closing) return fail(comm.has_been_closed(), fail_mode::graceful);
  if (collective_number) {
    body_ = make(*this);
    body_.start();
    if (body_.done()) return advance();
  }
  fail(core::cancelled_by(rank), fail_mode::graceful);
}

void composed_op::advance() {
  require_memory();
  error cause = failure ? failure : stream.update();
  if (!cause) cause = step_failure_;
  if (cause) return fail(cause, fail_mode::graceful);
  if (in_upcall_) return;
  if (waiting_) std::exchange(waiting_, nullptr).resume();
  if (!body_.done()) return;
  require_memory();
  if (body_.thrown()) return fail(core::to_error(body_.thrown()), fail_mode::graceful);
  if (running_.empty()) end();
}

/// A `bad_alloc` from the body may have unwound through the protocol, so it fails the whole engine.
void composed_op::require_memory() const {
  if (body_.done() && body_.thrown()) core::rethrow_if_out_of_memory(body_.thrown());
}

/// Fails the sub-operations too. The operation ends now, or when the last of them does.
void composed_op::fail(const error& cause, fail_mode mode) {
  if (intercepts_failure && mode != fail_mode::abort_and_wait) {
    clear_deadline();
    return intercepts_failure(cause);
  }
  if (has_sent_all && !failure && awaits_outcome(cause, mode)) return;
  if (!failure) failure = held_failure_ ? held_failure_ : cause;
  const error for_peers = error_for_peers ? error_for_peers(failure) : failure;
  if (lane_) protocol.failures.abort(*lane_->ctx, for_peers);
  fail_sub_ops(for_peers, mode);
  stream.close(for_peers);
  if (running_.empty() && (!in_upcall_ || engine.stopped())) return end();
  if (mode != fail_mode::graceful) clear_deadline();
}

void composed_op::fail_sub_ops(const error& cause, fail_mode mode) {
  for (auto it = running_.begin(); it != running_.end();) (it++)->running->fail(cause, mode);
}

/// For a failure after `has_sent_all`. The transfer may have succeeded at the peer, and a retry
/// would then be a duplicate. Returns true if the operation keeps running to learn the outcome.
bool composed_op::awaits_outcome(const error& cause, fail_mode mode) {
  const core::time_point now = core::clock::now();
  // The peer's outcome may have arrived in time, while this loop was held up.
  if (mode == fail_mode::abort_and_wait || (held_failure_ && now >= deadline)) read_links();
  irrevocable = stream->finished();
  if (stream->ended() || mode == fail_mode::abort_and_wait) return false;
  if (held_failure_) return now < deadline;
  fail_sub_ops(cause, mode);
  if (!running_.empty() || step_failure_) return false;
  held_failure_ = cause;
  engine.operations.set_deadline(*this, now + time_for_outcome);
  return true;
}

void composed_op::on_end() {
  stream.close({});
  if (failure && (irrevocable || (has_succeeded && has_succeeded()))) failure = {};
  // A background operation runs until its communicator closes, so `closed` is its success.
  if (has_trait(kind(), detail::op_trait::background) && comm.closing && failure == errc::closed)
    failure = {};
  body_ = {};
  if (on_outcome) on_outcome(failure);
  if (!lane_) return;
  lane_->closing = true;
  engine.comms.remove_operation(*lane_);
}

backends::buffer_use composed_op::try_release_buffers() {
  backends::buffer_use longest = backends::buffer_use::none;
  for (const sub_op& sub : running_)
    longest = std::max(longest, sub.running->try_release_buffers());
  return longest;
}

std::vector<int> composed_op::waiting_for() {
  std::vector<int> ranks;
  for (const sub_op& sub : running_)
    std::ranges::copy(sub.running->waiting_for(), back_inserter(ranks));
  if (const std::optional<int> other = stream.other_end()) ranks.push_back(*other);
  if (ranks.empty() && awaited) ranks = awaited();
  return core::sorted_set(std::move(ranks));
}

composed_op::awaiter composed_op::yield_if_due(std::size_t cost) noexcept {
  cost_ += cost;
  if (cost_ < cost_per_slice) return {{}, waiting_, true};
  cost_ = 0;
  engine.stop_advancing();
  wake();
  return event();
}

composed_op::awaiter composed_op::upcall(std::string_view name, std::function<void()> work) {
  const auto resume = [this](const error& thrown) {
    in_upcall_ = false;
    if (thrown && !step_failure_) step_failure_ = core::on_rank(rank, thrown);
    wake();
  };
  engine.begin_upcall(
      *new comm::upcall(engine, root_->cancellation, name, std::move(work), resume));
  in_upcall_ = true;
  return event();
}

sub_op& composed_op::start(detail::op_args args, sub_op_options extra) {
  const bool on_own_stream = !is_collective(args.kind) && !extra.on_lane;
  if (on_own_stream && stream->ended()) throw exception(stream->ended());
  if (args.lacks_extras) throw std::bad_alloc();
  args.opts.timeout = forever;
  auto& sub = pool.make<sub_op>(*this, std::move(args));
  running_.push_back(sub);
  comm_state* const elsewhere = extra.awaiting_setup_of;
  comm_state& usual = on_own_stream || extra.prologue ? comm : *root_->lane_;
  op_start begun{engine, elsewhere != nullptr ? *elsewhere : usual, sub, nullptr, &sub};
  mesh::signature signature = signature_of(sub.args, rank);
  if (extra.prologue) {
    signature.flags |= mesh::signature::prologue;
    signature.op = static_cast<std::uint8_t>(kind());
    signature.count += extra.key;
  }
  data_path path{.prepared = std::move(extra.prepared),
                 .needs_setup = elsewhere != nullptr,
                 .bypass_cache = extra.bypass_cache,
                 .stream = on_own_stream ? stream->in_mesh() : nullptr};
  if (engine.offloader.takes(!extra.via_mesh, path.prepared.get())) {
    start_offloaded(std::move(begun), signature, std::move(path));
  } else {
    start_data_op(std::move(begun), signature, std::move(path));
  }
  return sub;
}

sub_op& composed_op::start(detail::op_args args, std::shared_ptr<CUevent_st> input,
                           std::vector<piece> pieces, sub_op_options extra) {
  if (engine.offloader.has_gpu() && (args.in.where.is_cuda() || args.out.where.is_cuda())) {
    auto prepared = std::make_shared<backends::preparation>();
    prepared->input = std::move(input);
    prepared->pieces = std::move(pieces);
    prepared->layouts = args.extras->layouts;
    extra.prepared = std::move(prepared);
  }
  return start(std::move(args), std::move(extra));
}

sub_op& composed_op::start_batch(std::vector<batch::entry> transfers,
                                 std::shared_ptr<CUevent_st> input, cuda_event after) {
  auto prepared = std::make_shared<backends::preparation>();
  prepared->transfers = std::move(transfers);
  prepared->input = std::move(input);
  return start({detail::op_kind::barrier, {}, {}, 0, {.after = after}},
               {.prepared = std::move(prepared)});
}

sub_op& composed_op::fork(const body_maker& make, bool tolerated) {
  auto& sub = pool.make<sub_op>(*this, detail::op_args(kind(), {}, {}, 0, opts));
  sub.args.opts.timeout = forever;
  sub.args.opts.progress = {};
  sub.tolerated = tolerated;
  running_.push_back(sub);
  composed_op& child = create({engine, comm, sub, nullptr, &sub});
  child.root_ = root_;
  child.run(make);
  return sub;
}

void composed_op::detach(comm::engine& owner, comm_state& on, detail::op_kind what,
                         const options& settings, const body_maker& make) {
  detail::comm_call& detached = *new detached_call(what, settings);
  owner.calls.add(detached);
  create({owner, on, detached}).run(make);
}

error composed_op::retire(sub_op& ended) noexcept {
  error outcome = std::move(ended.result);
  pool.destroy(ended);
  return outcome;
}

void composed_op::open_private_lane() {
  lane_ = engine.comms.open_private_lane(comm);
  engine.comms.add_operation(*lane_);  // So that closing `comm` leaves the lane open.
}

std::vector<int> composed_op::awaited_on_lane() const {
  const std::span<mesh::operation* const> live = lane_->ctx->collectives.live();
  return live.empty() ? std::vector<int>() : protocol.operations.awaited(*live.front());
}

std::span<std::byte> composed_op::scratch(std::size_t bytes) try {
  return scratch_.emplace_back(pool, bytes);
} catch (const std::bad_alloc&) {
  throw exception(core::on_rank(rank, core::out_of_memory()));
}

composed_op::task finish(composed_op& op, sub_op& sub) {
  while (sub.running != nullptr || (sub.result && !sub.tolerated)) co_await op.event();
  op.retire(sub);
}

}  // namespace convene::comm
