#include "queue/turn_state.hpp"

#include "core/failure.hpp"

namespace convene::detail {
namespace {

std::chrono::nanoseconds timeout_of(const queue_state& queue, const turn_options& opts) noexcept {
  return opts.timeout ? *opts.timeout : queue.engine().settings.timeout;
}

/// What a queue's later turns report, once a turn has failed with `cause`.
error broken_by(const error& cause) {
  if (cause == errc::mismatch || cause == errc::peer_lost || cause == errc::aborted) return cause;
  return error(errc::aborted, fmt::format("a turn has failed: {}", cause.message()),
               {cause.ranks().begin(), cause.ranks().end()});
}

}  // namespace

/// A `take_turn` or a `finish`. It has no deadline, since the turn has.
class turn_state::watch_op final : public comm::comm_op {
 public:
  watch_op(comm::op_start&& start, std::shared_ptr<turn_state> watched) noexcept
      : comm_op(std::move(start)), turn_(std::move(watched)) {
    turn_->watchers_.push_back(*this);
  }

 private:
  void advance() override {
    if (kind() == op_kind::take_turn && turn_->is_granted_ && !turn_->outcome_) {
      result_of<turn>(static_cast<take_turn_call&>(call)).state_ = turn_;
      return end();
    }
    if (!turn_->outcome_) return;
    failure = *turn_->outcome_;
    end();
  }

  void fail(const error& cause, comm::fail_mode mode) override {
    if (kind() == op_kind::finish || mode != comm::fail_mode::graceful) {
      failure = cause;
      return end();
    }
    // The barrier ignores this if the ranks have agreed, and otherwise its failure is the turn's.
    if (!turn_->outcome_ && turn_->barrier_->running != nullptr)
      turn_->barrier_->running->fail(cause, mode);
  }

  std::vector<int> waiting_for() override {
    comm_op* const whole = turn_->op_;
    return whole != nullptr ? whole->waiting_for() : std::vector<int>();
  }

  const std::shared_ptr<turn_state> turn_;
};

turn_state::turn_state(std::shared_ptr<queue_state> of, const turn_options& opts)
    : queue(std::move(of)),
      launcher(std::make_shared<nccl::turn>(
          queue->nccl, opts.stream, core::after(core::clock::now(), timeout_of(*queue, opts)))),
      calls(*queue, *launcher),
      timeout_(timeout_of(*queue, opts)),
      key_(opts.key) {
  compared_.noun = "call";
  launcher->on_granted = [this] { on_granted(); };
}

void turn_state::take(take_turn_call& call, const asio::cancellation_slot& slot) {
  launcher->wake_launch_thread();
  queue->engine().start(queue->comm(), call, slot,
                        [self = shared_from_this()](comm::op_start&& start) {
                          if (start.comm.closing)
                            return start.complete(start.comm.has_been_closed());
                          core::pool& pool = start.engine.pool;
                          new (pool) watch_op(std::move(start), self);
                          self->begin();
                        });
}

void turn_state::finish(comm_call& call, const asio::cancellation_slot& slot) {
  if (calls.close()) launcher->end(true);
  queue->engine().start(queue->comm(), call, slot,
                        [self = shared_from_this()](comm::op_start&& start) {
                          if (self->outcome_) return start.complete(*self->outcome_);
                          core::pool& pool = start.engine.pool;
                          new (pool) watch_op(std::move(start), self);
                          self->on_calls_ended();
                        });
}

void turn_state::drop() noexcept try {
  if (!calls.close()) return;
  // A turn that never reached its user, as when its `pending` was dropped, may have no stream left.
  launcher->end(!calls.log().calls().empty());
  queue->engine().enter([self = shared_from_this()] { self->on_calls_ended(); });
} catch (const std::bad_alloc&) {
  queue->engine().run_out_of_memory();
}

recording turn_state::begin_recording() {
  recording made;
  made.number_ = calls.begin_recording();
  made.queue_ = queue->comm().id;
  return made;
}

void turn_state::launch(cuda_graph_exec graph, const recording& calls_in_it) {
  if (calls_in_it.queue_ != queue->comm().id)
    core::raise(errc::invalid_argument, "the recording is not one of this queue's");
  calls.launch(graph, calls_in_it.number_);
}

void turn_state::begin() {
  const options opts{.timeout = timeout_};
  comm::composed_op::detach(queue->engine(), queue->comm(), op_kind::take_turn, opts,
                            [this](comm::composed_op& op) { return run(op, *this); });
}

comm::composed_op::task turn_state::run(comm::composed_op& op, turn_state& self) {
  op.keep<std::shared_ptr<turn_state>>(self.shared_from_this());
  self.op_ = &op;
  op.on_outcome = [&self](const error& failure) { self.on_outcome(failure); };
  op.reason_for_wait = "behind another operation on the GPU";
  // The agreement could otherwise put this turn ahead of an earlier one, which its user awaits
  // first.
  self.launcher->is_deferred = !self.queue->asked.empty();
  self.queue->asked.push_back(self);
  op.open_private_lane();
  self.barrier_ = &op.start({op_kind::barrier, {}, {}, 0, {}},
                            {.prologue = true, .key = self.key_, .prepared = self.launcher});
  try {
    cuda::require_shared(self.launcher->stream);
  } catch (const exception& e) {
    throw exception(core::on_rank(op.rank, e.error()));
  }
  while (!self.has_ended_calls_) co_await op.event();

  op.reason_for_wait = "while its turn was on the GPU";
  co_await comm::compare_calls(op, self.calls.log(), self.compared_);
  // A turn proves nothing if an earlier one has put NCCL out of step, or has a mismatch of its own.
  while (&self.queue->begun.front() != &self) co_await op.event();
  if (self.queue->failure) throw exception(self.queue->failure);
  if (self.compared_.mismatch) {
    op.engine.comms.abort(op.comm, self.compared_.mismatch);
    throw exception(self.compared_.mismatch);
  }
  co_await comm::finish(op, *self.barrier_);
}

void turn_state::on_granted() {
  is_granted_ = true;
  op_->reason_for_wait = "before it had finished its turn";
  stop_asking();
  queue->begun.push_back(*this);
  wake_watchers();
}

void turn_state::stop_asking() noexcept {
  unlink();
  if (queue->asked.empty()) return;
  turn_state& next = queue->asked.front();
  next.launcher->is_deferred = false;
  if (comm::comm_op* const barrier = next.barrier_->running)
    barrier->protocol.operations.make_runnable(*barrier);
}

void turn_state::on_calls_ended() noexcept {
  has_ended_calls_ = true;
  if (op_ != nullptr) op_->wake();
}

void turn_state::on_outcome(const error& failure) {
  outcome_ = failure;
  op_ = nullptr;
  wake_watchers();
  if (!is_granted_) return stop_asking();
  unlink();
  if (!queue->begun.empty()) queue->begun.front().op_->wake();
  if (!failure || queue->failure) return;
  queue->failure = broken_by(failure);
  queue->engine().comms.abort(queue->comm(), queue->failure);
}

void turn_state::wake_watchers() noexcept {
  for (comm::comm_op& watcher : watchers_) watcher.protocol.operations.make_runnable(watcher);
}

}  // namespace convene::detail
