// `mutex` and `condition`: the lock and the condition in users' hands.

#include <limits>

#include <convene/condition.hpp>

#include "sync/monitor.hpp"

namespace convene {
namespace detail {

struct tenure {
  explicit tenure(std::shared_ptr<shared_lock> lock) noexcept : owner(std::move(lock)) {}

  const std::shared_ptr<shared_lock> owner;
  std::atomic<bool> released{false};

  // Guarded by the owner.
  sync::caller* lent_to = nullptr;  ///< A wait, which will take the lock again.
  bool over = false;                ///< The release has been carried out.
};

class shared_condition : public std::enable_shared_from_this<shared_condition> {
 public:
  explicit shared_condition(std::shared_ptr<shared_lock> lock);

  const std::shared_ptr<shared_lock> owner;
  sync::wait_queue waiters;
};

class shared_lock final : public sync::monitor {
 public:
  explicit shared_lock(const asio::any_io_executor& executor)
      : monitor(executor, asio::cancellation_type::all) {}

  using monitor::attach;

  /// Runs `body` for `call`.
  template <class Call>
  void start(Call& call, const asio::cancellation_slot& slot,
             sync::routine (shared_lock::*body)(sync::caller&, Call&)) {
    if (stopped()) return call.destroy();
    begin(call.limits, slot);
    submit([this, &call, body] {
      launch(call, [&](sync::caller& me) { return (this->*body)(me, call); });
    });
  }

  sync::routine take(sync::caller& me, sync_call& call) {
    auto held = std::make_shared<tenure>(std::static_pointer_cast<shared_lock>(shared_from_this()));
    const bool taken = co_await lock.acquire(me);
    if (!taken) co_return core::within("mutex", me.interruption);
    result_of<mutex::guard>(call).held_ = std::move(held);
    co_return error();
  }

  sync::routine wait(sync::caller& me, wait_call& call) {
    tenure* held = call.held.get();
    sync::wait_queue& waiters = call.condition->waiters;
    if (held == nullptr || held->owner.get() != this || held->lent_to != nullptr)
      co_return error(errc::invalid_argument, "condition: wait needs a guard that holds its lock");
    if (held->over && !me.interruption) me.interruption = guard_released();
    if (me.interruption) {
      // Between two waits for a predicate, it may have had a notification and not used it.
      if (!call.before_first_test) waiters.notify(1);
    } else if (!call.before_first_test) {
      const loan lent(*held, me);
      co_await waiters.wait(me);
      if (held->over) lock.release();
    }
    if (me.interruption) co_return core::within("condition", me.interruption);
    co_return error();
  }

  void release(std::shared_ptr<tenure> held) {
    held->released = true;
    submit([this, held = std::move(held)] {
      held->over = true;
      held->lent_to != nullptr ? interrupt(*held->lent_to, guard_released()) : lock.release();
    });
  }

 private:
  struct loan {
    loan(tenure& t, sync::caller& borrower) noexcept : held(t) { held.lent_to = &borrower; }
    ~loan() { held.lent_to = nullptr; }
    tenure& held;
  };

  static error guard_released() { return error(errc::cancelled, "its guard was released"); }
};

shared_condition::shared_condition(std::shared_ptr<shared_lock> lock)
    : owner(std::move(lock)), waiters(owner->lock) {}

const asio::any_io_executor& executor_of(const shared_lock& target) noexcept {
  return target.executor();
}

const asio::any_io_executor& executor_of(const shared_condition& target) noexcept {
  return target.owner->executor();
}

void start(shared_lock& target, sync_call& call, const asio::cancellation_slot& slot) {
  target.start(call, slot, &shared_lock::take);
}

void start(shared_condition& target, wait_call& call, const asio::cancellation_slot& slot) {
  call.condition = target.shared_from_this();
  target.owner->start(call, slot, &shared_lock::wait);
}

bool was_released(const tenure& held) noexcept { return held.released; }

void begin(shared_condition& target, patience& limits, const asio::cancellation_slot& slot) {
  target.owner->begin(limits, slot);
}

}  // namespace detail

mutex::mutex(const executor_type& executor)
    : state_(std::make_shared<detail::shared_lock>(executor)) {
  state_->attach(false);
}

bool mutex::locked() const noexcept { return state_->lock.held(); }

void mutex::guard::unlock() {
  if (!held_)
    core::raise(errc::invalid_argument, "mutex: unlock needs a guard that holds the lock");
  const std::shared_ptr<detail::tenure> held = std::move(held_);
  held->owner->release(held);
}

condition::condition(const mutex& lock)
    : mutex_(lock), state_(std::make_shared<detail::shared_condition>(lock.state_)) {}

void condition::notify(std::size_t count) const {
  if (!locked()) core::raise(errc::invalid_argument, "condition: notify needs the lock to be held");
  state_->owner->submit([state = state_, count] { state->waiters.notify(count); });
}

void condition::notify_all() const { notify(std::numeric_limits<std::size_t>::max()); }

}  // namespace convene
