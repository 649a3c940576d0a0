// `mutex` and `condition`: the public handles to a monitor's lock and wait queues.

#include <limits>

#include <convene/condition.hpp>

#include "sync/monitor.hpp"

namespace convene {
namespace detail {

/// One `mutex::guard`'s hold on the lock, which it shares with the condition waits that use it.
struct lock_ownership {
  explicit lock_ownership(std::shared_ptr<mutex_state> lock) noexcept : owner(std::move(lock)) {}

  const std::shared_ptr<mutex_state> owner;
  std::recursive_mutex pinning;       ///< See `pin`. Recursive: a predicate may release the guard.
  std::atomic<bool> released{false};  ///< Set at once, by the thread that releases the guard.

  // Guarded by the owner's loop lock.
  sync::waiter* active_wait = nullptr;  ///< The condition wait that will retake the lock.
  bool over = false;                    ///< The entry that carries out the release has run.
};

class condition_state : public std::enable_shared_from_this<condition_state> {
 public:
  explicit condition_state(std::shared_ptr<mutex_state> lock);

  const std::shared_ptr<mutex_state> owner;
  sync::wait_queue waiters;
};

/// The monitor that a `mutex`'s handles and conditions share.
class mutex_state final : public sync::monitor {
 public:
  explicit mutex_state(const asio::any_io_executor& executor)
      : monitor(executor, asio::cancellation_type::all) {}

  using monitor::attach;
  using monitor::start_waiter;

  /// The task behind `mutex::lock`. It allocates first, so that `bad_alloc` leaves the lock free.
  sync::task take(sync::waiter& me, sync_call& call) {
    auto held =
        std::make_shared<lock_ownership>(std::static_pointer_cast<mutex_state>(shared_from_this()));
    const bool taken = co_await lock.acquire(me);
    if (!taken) co_return core::within("mutex", me.failure);
    result_of<mutex::guard>(call).held_ = std::move(held);
    co_return error();
  }

  /// The task behind `condition::wait`. A wait for a predicate runs it again before each test.
  sync::task wait(sync::waiter& me, wait_call& call) {
    lock_ownership* held = call.held.get();
    sync::wait_queue& waiters = call.condition->waiters;
    if (held == nullptr || held->owner.get() != this || held->active_wait != nullptr)
      co_return error(errc::invalid_argument, "condition: wait needs a guard that holds its lock");
    // This tests `released`, since `over` is set later. A wait whose predicate was skipped because
    // of the release must fail now, and not wait again.
    if (me.failure || held->released) {
      // The previous step consumed a notification that the caller will not act on, so pass it on.
      if (call.step == wait_step::next_wait) waiters.notify(1);
      if (!me.failure) me.failure = guard_released();
    } else if (call.step != wait_step::first_test) {
      const wait_scope scope(*held, me);
      co_await waiters.wait(me);
      if (held->over) lock.release();  // The guard was released during the wait.
    }
    if (me.failure) co_return core::within("condition", me.failure);
    co_return error();
  }

  /// From any thread: releases a guard, once any predicate that is running has returned. If the
  /// guard is in a wait, this cancels the wait, which retakes the lock and then releases it.
  void release(std::shared_ptr<lock_ownership> held) {
    if (const auto pinned = pin(*held); !pinned || held->released.exchange(true)) return;
    enter([this, held = std::move(held)] {
      held->over = true;
      held->active_wait != nullptr ? held->active_wait->fail(guard_released()) : lock.release();
    });
  }

 private:
  struct wait_scope {
    wait_scope(lock_ownership& of, sync::waiter& w) noexcept : held(of) { held.active_wait = &w; }
    ~wait_scope() { held.active_wait = nullptr; }
    lock_ownership& held;
  };

  static error guard_released() { return error(errc::cancelled, "its guard was released"); }
};

condition_state::condition_state(std::shared_ptr<mutex_state> lock)
    : owner(std::move(lock)), waiters(owner->lock) {}

const asio::any_io_executor& executor_of(const mutex_state& target) noexcept {
  return target.executor();
}

const asio::any_io_executor& executor_of(const condition_state& target) noexcept {
  return target.owner->executor();
}

void start(mutex_state& target, sync_call& call, const asio::cancellation_slot& slot) {
  target.start_waiter(call, slot,
                      [&target, &call](sync::waiter& me) { return target.take(me, call); });
}

void start(condition_state& target, wait_call& call, const asio::cancellation_slot& slot) {
  call.condition = target.shared_from_this();
  try {
    begin(target, call.limits, call.held, slot);
  } catch (const std::bad_alloc&) {
    call.result = core::out_of_memory();
  }
  target.owner->start_waiter(
      call, slot, [&call](sync::waiter& me) { return call.condition->owner->wait(me, call); },
      call.step == wait_step::next_wait ? &target.waiters : nullptr);
}

void begin(condition_state& target, wait_limits& limits,
           const std::shared_ptr<lock_ownership>& held, const asio::cancellation_slot& slot) {
  if (limits.begun) return;
  target.owner->begin(limits, slot);
  if (!limits.cancellation || !held || held->owner != target.owner) return;
  // Dropping the wait's `pending` releases the guard too. A cancelled wait retakes the lock later,
  // and without the `pending` the guard's owner could not learn when.
  limits.cancellation->on_drop = [weak = std::weak_ptr(held)] {
    if (const auto alive = weak.lock()) alive->owner->release(alive);
  };
}

std::unique_lock<std::recursive_mutex> pin(lock_ownership& held) {
  std::unique_lock pinned(held.pinning);
  if (held.released) pinned.unlock();
  return pinned;
}

}  // namespace detail

mutex::mutex(const executor_type& executor)
    : state_(std::make_shared<detail::mutex_state>(executor)) {
  state_->attach();
}

bool mutex::locked() const noexcept { return state_->lock.held(); }

mutex::guard::operator bool() const noexcept { return held_ && !held_->released; }

void mutex::guard::unlock() {
  if (!*this)
    core::raise(errc::invalid_argument, "mutex: unlock needs a guard that holds the lock");
  release();
}

void mutex::guard::release() {
  const std::shared_ptr<detail::lock_ownership> held = std::move(held_);
  held->owner->release(held);
}

condition::condition(const mutex& lock)
    : mutex_(lock), state_(std::make_shared<detail::condition_state>(lock.state_)) {}

void condition::notify(std::size_t count) const {
  // Do not throw while the executor's context is being destroyed, since a destructor may notify.
  if (!locked() && !state_->owner->stopped())
    core::raise(errc::invalid_argument, "condition: notify needs the lock to be held");
  state_->owner->enter([state = state_, count] { state->waiters.notify(count); });
}

void condition::notify_all() const { notify(std::numeric_limits<std::size_t>::max()); }

}  // namespace convene
