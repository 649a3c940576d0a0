// The runner's handling of users' calls, and of the plan's end.

#include "graph/runner.hpp"

#include <algorithm>

#include <asio/bind_cancellation_slot.hpp>

#include "comm/membership.hpp"
#include "tensor/checks.hpp"
#include "transfer/devices.hpp"

namespace convene::graphs {
namespace {

using detail::plan_verb;

void abort_with(const communicator& group, const error& cause) {
  const detail::membership& member = *detail::group_of(group);
  member.engine->abort(member.session, cause);
}

/// Makes the plan's stream wait for an input on a GPU.
error check_input(const comm::engine& host, const detail::plan_call& user, cuda_stream stream) try {
  const tensor& input = user.input;
  if (error e = kernels::check_memory(input.data(), input.size(), input.dtype(), "input")) return e;
  const transfer::clearance ready = transfer::clear(host, std::span(&input, 1), user.opts);
  if (!ready.refusal && input.device().is_cuda() && host.gpu() != nullptr)
    transfer::order_after(host, ready, {.stream = stream});
  return ready.refusal;
} catch (const exception& e) {
  return e.error();
}

}  // namespace

/// If it is destroyed uncalled, so is the context; or there has been no memory to start its wait.
class runner::alarm_handler {
 public:
  alarm_handler(std::shared_ptr<runner> owner, std::shared_ptr<asio::steady_timer> timer) noexcept
      : owner_(std::move(owner)), timer_(std::move(timer)) {}
  alarm_handler(alarm_handler&&) noexcept = default;
  alarm_handler& operator=(alarm_handler&&) = delete;
  ~alarm_handler() {
    if (owner_ && owner_->alarm_is_set_) owner_->shut_down(timer_);
  }

  void operator()(asio::error_code /*rung_or_cancelled*/) {
    const std::shared_ptr<runner> owner = std::move(owner_);
    owner->enter([&] { owner->ring(timer_); });
  }

 private:
  std::shared_ptr<runner> owner_;
  std::shared_ptr<asio::steady_timer> timer_;
};

runner::runner(blueprint&& given)
    : made_(std::move(given)),
      graph_(detail::graph_access::read(made_.source)),
      host_(detail::group_of(made_.home)->engine),
      rank_(made_.home.rank()),
      whereabouts_(comm::describe(*detail::group_of(made_.home)->session, "")),
      schedule_(graph_, made_.driver, rank_),
      has_a_part_(!schedule_.places.empty()),
      calls_(*host_),
      shapes_(schedule_.places.size()),
      performer_(host_),
      inlets_(schedule_.receives.size()),
      outlets_(schedule_.sends.size()) {
  open_channels();
}

void runner::start(detail::plan_call& user, asio::cancellation_slot slot) {
  if (host_->stopped() || host_->is_inherited()) return host_->turn_away(user);
  host_->start_elsewhere(user, describe(user.verb, user.input.size_bytes()));
  error refusal;
  try {
    if (user.verb == plan_verb::execute && detail::was_abandoned(user)) {
      refusal = error(errc::cancelled);
    } else if (user.verb == plan_verb::execute) {
      refusal = is_driver()
                    ? check_input(*host_, user, made_.stream)
                    : core::failure(errc::invalid_argument, "the driver is rank {}", driver());
    }
  } catch (const std::bad_alloc&) {
    refusal = core::out_of_memory();
  }
  bool listed = false;
  enter([&] {
    call& c = calls_.add(user);
    listed = true;
    if (refusal) return calls_.decide(c, core::on_rank(rank_, refusal));
    if (slot.is_connected()) {
      slot.assign(
          [weak = weak_from_this(), target = std::weak_ptr(c.self)](asio::cancellation_type type) {
            const std::shared_ptr<runner> self = weak.lock();
            if (!self || !detail::cancels(type)) return;
            self->enter([&] {
              const std::shared_ptr<call> found = target.lock();
              if (!found) return;
              if (!found->decided) self->give_up(*found, core::cancelled_by(self->rank_));
              if (detail::is_abandoning()) found->recall(type);
            });
          });
    }
    accept(c);
  });
  if (listed) return;
  if (user.verb != plan_verb::close) user.result = core::out_of_memory();
  host_->end_elsewhere(user);
}

void runner::accept(call& c) {
  switch (c.user->verb) {
    case plan_verb::execute:
      if (over_) return calls_.decide(c, over_);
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

/// Follows every event.
void runner::settle() {
  if (!over_) turn_over();
  if (!over_ && (closing_ ? !calls_.has_executions() : dropped_ && calls_.empty())) {
    const char* deed = closing_ ? "closed" : "dropped";
    end(error(errc::closed, fmt::format("rank {} has {} the plan", rank_, deed), {rank_}),
        closing_ || has_a_part_);
  }
  if (over_) finish_ending();
  tend_watch();
  tend_alarm();
  const bool is_idle =
      (watch_ == watch_state::on && !needs_watch()) || (!alarm_.expired() && !needs_alarm());
  if (is_idle && !std::exchange(rest_is_due_, true))
    host_->post_work([self = shared_from_this()] { self->enter([&] { self->rest(); }); });
}

/// For a call that is undecided.
void runner::give_up(call& c, const error& cause) {
  if (c.execution) {
    at(*c.execution).caller = nullptr;
    cancel(*c.execution, cause);
    announce_cancellation(*c.execution, cause);
    c.recall(asio::cancellation_type::terminal);
  }
  const bool was_active = is_active();
  calls_.decide(c, cause);
  if (was_active && !is_active()) stop_reading();
}

operation_record runner::describe(plan_verb verb, std::size_t bytes) const {
  operation_record record = whereabouts_;
  record.name = to_string(verb);
  record.bytes = bytes;
  return record;
}

void runner::list_pending(std::vector<operation_record>& records, std::size_t most) {
  const std::lock_guard lock(mutex_);
  for (const call* c : calls_.oldest(most)) {
    const detail::witness* seen = c->user->observed;
    operation_record& record =
        records.emplace_back(seen != nullptr ? seen->operation : describe(c->user->verb, c->bytes));
    if (seen == nullptr) record.started = c->began;
    record.waiting_for = late_ranks(*c);
  }
}

std::vector<int> runner::late_ranks(const call& c) {
  std::vector<int> ranks;
  if (!c.execution || c.decided) return ranks;
  for (const std::size_t place : schedule_.outputs) {
    if (!at(*c.execution).cells[place].ready)
      ranks.push_back(home_of(graph_, schedule_.places[place].number, driver()));
  }
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  return ranks;
}

error runner::lateness(const call& c) {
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

/// Aborting the plan's lanes tells the other ranks, and ends what is pending here.
void runner::end(const error& cause, bool everywhere) {
  if (over_) return;
  over_ = cause;
  if (performing_) performer_.cancel();
  calls_.decide_all(calls_.running, cause);
  calls_.decide_all(calls_.waiting, cause);
  for (execution& x : std::exchange(live_, {})) {
    for (cell& c : x.cells) trash_.push_back(std::move(c.value));
  }
  if (everywhere) abort_with(made_.home, cause);
  for (const communicator& group : std::exchange(made_.groups, {})) abort_with(group, cause);
  close_channels();
  // This waits until the abort is on its way, in case the process exits next.
  std::exchange(made_.home, {}).close(then([](const error& /*late*/) {}));
}

void runner::finish_ending() {
  if (operations_ > 0 || performing_) return;
  calls_.decide_all(calls_.serving, over_ == errc::closed ? error() : over_);
  calls_.decide_all(calls_.closing, {});
}

/// The plan's state cannot be trusted, so the engine fails too, which lets go of the calls' inputs
/// and tells the other ranks. A task that is running is waited for.
void runner::give_up_all() noexcept {
  host_->run_out_of_memory();
  if (performing_) return core::retry_allocation([this] { performer_.cancel(); });
  calls_.fail_all(core::out_of_memory());
  if (const auto timer = std::exchange(alarm_, {}).lock()) timer->cancel();
}

void runner::tend_watch() {
  if (watch_ != watch_state::off || !needs_watch()) return;
  watch_ = watch_state::on;
  auto handler = [self = shared_from_this()](const error& failure, const error& cause) {
    self->enter([&] {
      self->watch_ = watch_state::off;
      if (failure != errc::cancelled)
        self->end(failure ? core::cause_of(failure) : cause, self->has_a_part_);
    });
  };
  // It is cancelled whenever the plan goes idle, which is no failure for users to hear of.
  detail::request watch(detail::op_kind::failed, {}, {}, 0, {});
  watch.unseen = true;
  detail::initiation<detail::membership, detail::operation, error>(detail::group_of(made_.home))(
      asio::bind_cancellation_slot(stop_watch_.slot(), std::move(handler)), std::move(watch));
}

/// It also keeps `run()` from returning while a task is on another executor.
void runner::tend_alarm() {
  if (!needs_alarm()) return;
  const core::time_point wanted = calls_.empty() ? core::never : calls_.next_deadline();
  if (!alarm_.expired() && alarm_time_ <= wanted) return;
  if (const auto later = alarm_.lock()) later->cancel();
  const auto timer = std::make_shared<asio::steady_timer>(executor(), wanted);
  alarm_ = timer;
  alarm_time_ = wanted;
  alarm_is_set_ = false;
  timer->async_wait(alarm_handler(shared_from_this(), timer));
  alarm_is_set_ = true;
}

void runner::ring(const std::shared_ptr<asio::steady_timer>& timer) {
  if (alarm_.lock() != timer) return;
  alarm_.reset();
  const core::time_point now = core::clock::now();
  // A turn's worth; the alarm then rings again.
  for (int count = 0; count < 256; ++count) {
    if (call* late = calls_.overdue(now)) give_up(*late, lateness(*late));
  }
}

void runner::rest() {
  rest_is_due_ = false;
  if (watch_ == watch_state::on && !needs_watch()) {
    watch_ = watch_state::stopping;
    stop_watch_.emit(asio::cancellation_type::terminal);
  }
  if (needs_alarm()) return;
  if (const auto timer = std::exchange(alarm_, {}).lock()) timer->cancel();
}

void runner::shut_down(const std::shared_ptr<asio::steady_timer>& timer) {
  std::unique_lock lock(mutex_);
  if (alarm_.lock() != timer) return;
  if (performing_) performer_.cancel();  // Its executor may live on.
  const std::vector<detail::plan_call*> users = calls_.take_all();
  lock.unlock();
  for (detail::plan_call* user : users) host_->destroy_elsewhere(*user);
}

}  // namespace convene::graphs
