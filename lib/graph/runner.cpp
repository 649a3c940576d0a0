// The runner's handling of users' calls, and of the plan's end.

#include "graph/runner.hpp"

#include <algorithm>

#include <asio/bind_cancellation_slot.hpp>

#include "comm/comm_handle.hpp"
#include "tensor/checks.hpp"
#include "transfer/devices.hpp"

namespace convene::graphs {
namespace {

using detail::plan_verb;

void abort_with(const communicator& group, const error& cause) {
  const detail::comm_handle& handle = *detail::handle_of(group);
  handle.engine->abort(handle.state, cause);
}

/// Makes the plan's stream wait for an input on a GPU.
error check_input(const comm::engine& engine, const detail::plan_call& user,
                  cuda_stream stream) try {
  const tensor& input = user.input;
  if (error e = kernels::check_memory(input.data(), input.size(), input.dtype(), "input")) return e;
  const transfer::readiness ready =
      transfer::prepare_tensors(engine, std::span(&input, 1), user.opts);
  if (!ready.failure && input.device().is_cuda() && engine.gpu() != nullptr)
    transfer::order_after(engine, ready, {.stream = stream});
  return ready.failure;
} catch (const exception& e) {
  return e.error();
}

}  // namespace

/// Destroyed uncalled if the `io_context` is destroyed, or if its wait cannot be allocated.
class runner::timer_handler {
 public:
  timer_handler(std::shared_ptr<runner> owner, std::shared_ptr<asio::steady_timer> timer) noexcept
      : owner_(std::move(owner)), timer_(std::move(timer)) {}
  timer_handler(timer_handler&&) noexcept = default;
  timer_handler& operator=(timer_handler&&) = delete;
  ~timer_handler() {
    if (owner_ && owner_->timer_is_set_) owner_->shut_down(timer_);
  }

  void operator()(asio::error_code /*expired_or_cancelled*/) {
    const std::shared_ptr<runner> owner = std::move(owner_);
    owner->enter([&] { owner->on_timer(timer_); });
  }

 private:
  std::shared_ptr<runner> owner_;
  std::shared_ptr<asio::steady_timer> timer_;
};

runner::runner(compiled_plan&& given)
    : made_(std::move(given)),
      graph_(detail::graph_access::read(made_.source)),
      engine_(detail::handle_of(made_.comm)->engine),
      rank_(made_.comm.rank()),
      record_base_(comm::describe(*detail::handle_of(made_.comm)->state, "")),
      schedule_(graph_, made_.driver, rank_),
      has_a_part_(!schedule_.places.empty()),
      calls_(*engine_),
      shapes_(schedule_.places.size()),
      task_runner_(engine_),
      in_edges_(schedule_.receives.size()),
      out_edges_(schedule_.sends.size()) {
  open_channels();
}

void runner::start(detail::plan_call& user, asio::cancellation_slot slot) {
  if (engine_->stopped() || engine_->is_inherited()) return engine_->fail_unusable(user);
  engine_->register_source_op(user, describe(user.verb, user.input.size_bytes()));
  error failure;
  try {
    if (user.verb == plan_verb::execute && detail::was_dropped(user)) {
      failure = error(errc::cancelled);
    } else if (user.verb == plan_verb::execute) {
      failure = is_driver()
                    ? check_input(*engine_, user, made_.stream)
                    : core::failure(errc::invalid_argument, "the driver is rank {}", driver());
    }
  } catch (const std::bad_alloc&) {
    failure = core::out_of_memory();
  }
  bool listed = false;
  enter([&] {
    call& c = calls_.add(user);
    listed = true;
    if (failure) return calls_.decide(c, core::on_rank(rank_, failure));
    if (slot.is_connected()) {
      slot.assign(
          [weak = weak_from_this(), target = std::weak_ptr(c.self)](asio::cancellation_type type) {
            const std::shared_ptr<runner> self = weak.lock();
            if (!self || !detail::cancels(type)) return;
            self->enter([&] {
              const std::shared_ptr<call> found = target.lock();
              if (!found) return;
              if (!found->decided) self->fail_call(*found, core::cancelled_by(self->rank_));
              if (detail::is_dropping()) found->cancel_uses(type);
            });
          });
    }
    accept(c);
  });
  if (listed) return;
  if (user.verb != plan_verb::close) user.result = core::out_of_memory();
  engine_->complete_source_op(user);
}

void runner::accept(call& c) {
  switch (c.user->verb) {
    case plan_verb::execute:
      if (end_cause_) return calls_.decide(c, end_cause_);
      if (closing_) return calls_.decide(c, error(errc::closed, "the plan is closing", {rank_}));
      return calls_.waiting.push_back(c);
    case plan_verb::serve:
      calls_.serving.push_back(c);
      return read_all();
    case plan_verb::close:
      closing_ = true;
      return calls_.closing.push_back(c);
  }
}

void runner::abort() {
  enter([this] {
    end(error(errc::aborted, fmt::format("rank {} has aborted the plan", rank_), {rank_}), true);
  });
}

void runner::release() {
  enter([this] { dropped_ = true; });
}

/// Runs after every event: advances the executions, and ends the plan if that is due.
void runner::settle() {
  if (!end_cause_) retire_and_admit();
  if (!end_cause_ && (closing_ ? !calls_.has_executions() : dropped_ && calls_.empty())) {
    const char* action = closing_ ? "closed" : "dropped";
    end(error(errc::closed, fmt::format("rank {} has {} the plan", rank_, action), {rank_}),
        closing_ || has_a_part_);
  }
  if (end_cause_) finish_ending();
  update_watch();
  update_timer();
  const bool is_idle =
      (watch_ == watch_state::on && !needs_watch()) || (!timer_.expired() && !needs_timer());
  if (is_idle && !std::exchange(idle_is_due_, true))
    engine_->post_work([self = shared_from_this()] { self->enter([&] { self->go_idle(); }); });
}

/// `c` must be undecided.
void runner::fail_call(call& c, const error& cause) {
  if (c.execution) {
    at(*c.execution).caller = nullptr;
    cancel(*c.execution, cause);
    announce_cancellation(*c.execution, cause);
    c.cancel_uses(asio::cancellation_type::terminal);
  }
  const bool was_active = is_active();
  calls_.decide(c, cause);
  if (was_active && !is_active()) stop_reading();
}

operation_record runner::describe(plan_verb verb, std::size_t bytes) const {
  operation_record record = record_base_;
  record.name = to_string(verb);
  record.bytes = bytes;
  return record;
}

void runner::list_pending(std::vector<operation_record>& records, std::size_t most) {
  const std::lock_guard lock(mutex_);
  for (const call* c : calls_.oldest(most)) {
    const detail::trace_span* trace = c->user->observed;
    operation_record& record = records.emplace_back(
        trace != nullptr ? trace->operation : describe(c->user->verb, c->bytes));
    if (trace == nullptr) record.started = c->began;
    record.waiting_for = late_ranks(*c);
  }
}

std::vector<int> runner::late_ranks(const call& c) {
  std::vector<int> ranks;
  if (!c.execution || c.decided) return ranks;
  for (const std::size_t place : schedule_.outputs) {
    if (!at(*c.execution).cells[place].ready)
      ranks.push_back(producer_of(graph_, schedule_.places[place].number, driver()));
  }
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  return ranks;
}

error runner::timeout_error(const call& c) {
  std::string message =
      fmt::format("rank {} timed out after {}", rank_, core::name_duration(c.timeout));
  std::vector<int> ranks = late_ranks(c);
  if (c.execution) {
    message += ", waiting for the outputs of " + core::name_ranks(ranks);
  } else if (c.user->verb == plan_verb::execute) {
    message += fmt::format(", waiting for its turn with {} in flight", live_.size());
  }
  return error(errc::timed_out, std::move(message), std::move(ranks));
}

/// Aborting the plan's lanes notifies the other ranks, and ends what is pending here.
void runner::end(const error& cause, bool everywhere) {
  if (end_cause_) return;
  end_cause_ = cause;
  if (task_running_) task_runner_.cancel();
  calls_.decide_all(calls_.running, cause);
  calls_.decide_all(calls_.waiting, cause);
  for (execution& x : std::exchange(live_, {})) {
    for (cell& c : x.cells) garbage_.push_back(std::move(c.value));
  }
  if (everywhere) abort_with(made_.comm, cause);
  for (const communicator& group : std::exchange(made_.groups, {})) abort_with(group, cause);
  close_channels();
  // This waits until the abort is on its way, in case the process exits next.
  std::exchange(made_.comm, {}).close(then([](const error& /*late*/) {}));
}

void runner::finish_ending() {
  if (operations_ > 0 || task_running_) return;
  calls_.decide_all(calls_.serving, end_cause_ == errc::closed ? error() : end_cause_);
  calls_.decide_all(calls_.closing, {});
}

/// The plan's state cannot be trusted, so the engine fails too, which lets go of the calls' inputs
/// and notifies the other ranks. A task that is running is waited for.
void runner::fail_all() noexcept {
  engine_->run_out_of_memory();
  if (task_running_) return core::retry_allocation([this] { task_runner_.cancel(); });
  calls_.fail_all(core::out_of_memory());
  if (const auto timer = std::exchange(timer_, {}).lock()) timer->cancel();
}

void runner::update_watch() {
  if (watch_ != watch_state::off || !needs_watch()) return;
  watch_ = watch_state::on;
  auto handler = [self = shared_from_this()](const error& failure, const error& cause) {
    self->enter([&] {
      self->watch_ = watch_state::off;
      if (failure != errc::cancelled)
        self->end(failure ? core::cause_of(failure) : cause, self->has_a_part_);
    });
  };
  // It is cancelled whenever the plan goes idle, which is no failure to report to users.
  detail::op_args watch(detail::op_kind::failed, {}, {}, 0, {});
  watch.internal = true;
  detail::initiation<detail::comm_handle, detail::operation, error>(detail::handle_of(made_.comm))(
      asio::bind_cancellation_slot(stop_watch_.slot(), std::move(handler)), std::move(watch));
}

/// The timer also keeps `run()` from returning while a task is on another executor.
void runner::update_timer() {
  if (!needs_timer()) return;
  const core::time_point wanted = calls_.empty() ? core::never : calls_.next_deadline();
  if (!timer_.expired() && timer_expiry_ <= wanted) return;
  if (const auto later = timer_.lock()) later->cancel();
  const auto timer = std::make_shared<asio::steady_timer>(executor(), wanted);
  timer_ = timer;
  timer_expiry_ = wanted;
  timer_is_set_ = false;
  timer->async_wait(timer_handler(shared_from_this(), timer));
  timer_is_set_ = true;
}

void runner::on_timer(const std::shared_ptr<asio::steady_timer>& timer) {
  if (timer_.lock() != timer) return;
  timer_.reset();
  const core::time_point now = core::clock::now();
  // Enough for one time slice; if more are overdue, the timer fires again.
  for (int count = 0; count < 256; ++count) {
    if (call* late = calls_.overdue(now)) fail_call(*late, timeout_error(*late));
  }
}

void runner::go_idle() {
  idle_is_due_ = false;
  if (watch_ == watch_state::on && !needs_watch()) {
    watch_ = watch_state::stopping;
    stop_watch_.emit(asio::cancellation_type::terminal);
  }
  if (needs_timer()) return;
  if (const auto timer = std::exchange(timer_, {}).lock()) timer->cancel();
}

void runner::shut_down(const std::shared_ptr<asio::steady_timer>& timer) {
  std::unique_lock lock(mutex_);
  if (timer_.lock() != timer) return;
  if (task_running_) task_runner_.cancel();  // Its executor may live on.
  const std::vector<detail::plan_call*> users = calls_.take_all();
  lock.unlock();
  for (detail::plan_call* user : users) engine_->destroy_source_op(*user);
}

}  // namespace convene::graphs
