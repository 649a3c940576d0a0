#include "graph/runner.hpp"

#include <asio/bind_cancellation_slot.hpp>

#include "comm/internal_calls.hpp"
#include "tensor/checks.hpp"
#include "transfer/devices.hpp"

namespace convene::graphs {
namespace {

using detail::plan_verb;

/// Checks the input of an `execute`. If it is on a GPU, makes the plan's stream wait for it.
error check_input(const comm::engine& engine, const detail::plan_call& user,
                  cuda_stream stream) try {
  const tensor& input = user.input;
  if (error e = kernels::check_memory(input.data(), input.size(), input.dtype(), "input")) return e;
  const const_strided_view view = input;
  const transfer::readiness ready = transfer::prepare_tensors(engine, {&view, 1}, user.opts);
  if (!ready.failure && input.device().is_cuda() && engine.offloader.has_gpu())
    transfer::order_after(engine, ready, {.stream = stream});
  return ready.failure;
} catch (const exception& e) {
  return e.error();
}

}  // namespace

std::shared_ptr<runner> runner::create(compiled_plan&& given) {
  auto self = core::make_fork_safe<runner>(std::move(given));
  self->bind_to_process();
  self->attach();
  self->engine_->calls.add_loop(self);
  return self;
}

runner::runner(compiled_plan&& given)
    : progress_loop(given.comm.get_executor()),
      made_(std::move(given)),
      graph_(detail::graph_access::read(made_.source)),
      engine_(detail::handle_of(made_.comm)->engine),
      rank_(made_.comm.rank()),
      record_base_(comm::describe(*detail::handle_of(made_.comm)->state, "")),
      schedule_(graph_, made_.driver, rank_),
      executions(*this, schedule_),
      actions(*this, schedule_, engine_),
      edges(*this, schedule_) {
  edges.open(made_.comm.lane(0));
}

void runner::start(detail::plan_call& user, asio::cancellation_slot slot) {
  if (engine_->stopped() || engine_->is_inherited()) return engine_->fail_unusable(user);
  engine_->calls.count_external_start();
  std::shared_ptr<detail::cancel_state> cancellation;
  error failure;
  try {
    if (const auto& reporter = engine_->settings.reporter)
      reporter->start(user, describe(user.verb, user.input.size_bytes()));
    cancellation = connect(slot, detail::terminal_or_partial);
    if (user.verb == plan_verb::execute && detail::was_dropped(user)) {
      failure = error(errc::cancelled);
    } else if (user.verb == plan_verb::execute) {
      failure = is_driver()
                    ? check_input(*engine_, user, made_.stream)
                    : core::failure(errc::invalid_argument, "the driver is rank {}", driver());
    }
  } catch (const std::bad_alloc&) {
    // If this rank cannot serve or close, the others must be notified, so the engine fails.
    if (user.verb != plan_verb::execute) engine_->run_out_of_memory();
    if (user.verb != plan_verb::close) failure = core::out_of_memory();
  }
  bool listed = false;
  enter_and_wait([&] {
    auto& c = *new call_op(*this, user, std::move(cancellation));
    listed = true;
    failure ? c.decide(core::on_rank(rank_, failure)) : accept(c);
  });
  if (listed) return;
  // The entry was refused, or threw before the `call_op` existed, so the call must end here.
  if (user.verb != plan_verb::close) user.result = core::out_of_memory();
  engine_->calls.count_external_end(user.result);
  engine_->post(user);
}

void runner::accept(call_op& c) {
  switch (c.user.verb) {
    case plan_verb::execute:
      if (end_cause_) return c.decide(end_cause_);
      if (closing_) return c.decide(error(errc::closed, "the plan is closing", {rank_}));
      return waiting_.push_back(c);
    case plan_verb::serve:
      serving_.push_back(c);
      return edges.read_all();
    case plan_verb::close:
      closing_ = true;
      return closers_.push_back(c);
  }
}

/// Completes a call. The handler is posted to the engine, which is about to run anyway, whereas
/// this loop would need a time slice just for that.
void runner::conclude(detail::plan_call& user) noexcept {
  engine_->calls.count_external_end(user.result);
  stopped() ? complete(user) : engine_->post(user);
}

void runner::abort() {
  enter([this] {
    end(error(errc::aborted, fmt::format("rank {} has aborted the plan", rank_), {rank_}), true);
  });
}

void runner::release() {
  enter([this] { dropped_ = true; });
}

/// Advances the executions, and ends the plan if that is due.
void runner::end_entry() {
  if (!end_cause_) retire_and_admit();
  const bool has_executions = !waiting_.empty() || !running_.empty();
  if (!end_cause_ && (closing_ ? !has_executions : dropped_ && operations.empty())) {
    const char* action = closing_ ? "closed" : "dropped";
    end(error(errc::closed, fmt::format("rank {} has {} the plan", rank_, action), {rank_}),
        closing_ || has_a_part());
  }
  if (end_cause_ && awaited_ == 0 && !actions.is_task_running()) {
    call_op::decide_all(serving_, end_cause_ == errc::closed ? error() : end_cause_);
    call_op::decide_all(closers_, {});
  }
  update_watch();
  if (watch_ != watch_state::on || needs_watch() || idle_is_due_) return;
  engine_->post_work([self = share()] { self->enter([r = self.get()] { r->go_idle(); }); });
  idle_is_due_ = true;
}

/// Runs actions, retires finished executions and begins waiting ones, until nothing more can move.
void runner::retire_and_admit() {
  for (bool moved = true; moved;) {
    actions.advance();
    moved = executions.retire();
    for (; !waiting_.empty() && executions.size() < graph_.in_flight; moved = true) {
      running_.splice(running_.end(), waiting_, waiting_.begin());
      executions.admit(running_.back());
    }
    if (moved) edges.read_all();
  }
}

void runner::task_ended(tensor value, error failure, bool fatal) {
  submit_and_wait([&] {
    actions.note_task_returned();
    if (failure_) return fail(failure_);
    run_entry([&] {
      if (fatal) end(failure, true);
      if (!end_cause_) actions.end_task(std::move(value), std::move(failure));
    });
  });
}

void runner::discard(std::vector<tensor> values) {
  if (!values.empty()) engine_->post_work([unused = std::move(values)] {});
}

void runner::fail_call(call_op& c, const error& cause) {
  if (c.execution) {
    executions.at(*c.execution).caller = nullptr;
    executions.cancel(*c.execution, cause);
    edges.announce_cancellation(*c.execution, cause);
    c.cancel_uses();
  }
  const bool was_active = is_active();
  c.decide(cause);
  if (was_active && !is_active()) edges.stop_reading();
}

operation_record runner::describe(plan_verb verb, std::size_t bytes) const {
  operation_record record = record_base_;
  record.name = to_string(verb);
  record.bytes = bytes;
  return record;
}

/// Aborting the plan's lanes notifies the other ranks, and ends what is pending here.
void runner::end(const error& cause, bool everywhere) {
  if (end_cause_) return;
  end_cause_ = cause;
  actions.cancel_task();
  executions.clear();
  call_op::decide_all(running_, cause);
  call_op::decide_all(waiting_, cause);
  if (everywhere) detail::handle_of(made_.comm)->abort(cause);
  for (const communicator& group : std::exchange(made_.groups, {}))
    detail::handle_of(group)->abort(cause);
  edges.close();
  // `serve` and `close` wait for this, so the abort is on its way even if the process exits next.
  std::exchange(made_.comm, {}).close(then([](const error& /*late*/) {}));
}

void runner::stop() {
  actions.cancel_task();  // The task's executor may outlive this loop's.
  progress_loop::stop();
}

/// An entry has thrown, so the plan's state cannot be trusted. Failing the engine too releases the
/// calls' inputs and notifies the other ranks. If a task is running, the calls wait for it, and
/// `task_ended` calls this again.
void runner::fail(const error& cause) noexcept {
  if (!failure_) failure_ = cause;
  watch_ = watch_state::off;
  engine_->run_out_of_memory();
  core::retry_allocation([this] { actions.cancel_task(); });
  operations.for_each([this](async::operation& op) {
    actions.is_task_running() ? operations.set_deadline(op, core::never)
                              : static_cast<call_op&>(op).fail_now(failure_);
  });
}

void runner::update_watch() {
  if (watch_ != watch_state::off || !needs_watch()) return;
  watch_ = watch_state::on;
  auto handler = [self = share()](const error& failure, const error& cause) {
    self->enter_and_wait([&] {
      self->watch_ = watch_state::off;
      if (failure != errc::cancelled)
        self->end(failure ? core::cause_of(failure) : cause, self->has_a_part());
    });
  };
  // The watch is cancelled whenever the plan goes idle, which observers should not see.
  comm::initiate_internal<error>(
      made_.comm, {detail::op_kind::failed, {}, {}, 0, {}},
      asio::bind_cancellation_slot(stop_watch_.slot(), std::move(handler)));
}

void runner::go_idle() {
  idle_is_due_ = false;
  if (watch_ != watch_state::on || needs_watch()) return;
  watch_ = watch_state::stopping;
  stop_watch_.emit(asio::cancellation_type::terminal);
}

}  // namespace convene::graphs
