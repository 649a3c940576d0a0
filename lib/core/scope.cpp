#include "core/scope.hpp"

#include <list>

#include <asio/as_tuple.hpp>
#include <asio/bind_cancellation_slot.hpp>
#include <asio/co_spawn.hpp>
#include <asio/post.hpp>

#include "core/failure.hpp"

namespace convene::core {
namespace {

/// Posts before starting `task`, so that `spawn` runs none of it and a cancellation can reach it.
asio::awaitable<void> start_later(asio::awaitable<void> task) {
  co_await asio::post(asio::deferred);
  co_await std::move(task);
}

asio::awaitable<void> then_end(asio::awaitable<void> task, scope& race) {
  co_await std::move(task);
  race.end();
}

}  // namespace

struct scope::state {
  explicit state(const asio::any_io_executor& s) : strand(s), changed(s, never) {}

  void end(error first) {
    if (std::exchange(ended, true)) return;
    outcome = std::move(first);
    for (asio::cancellation_signal& task : tasks) task.emit(asio::cancellation_type::terminal);
    changed.cancel();
  }

  asio::any_io_executor strand;
  asio::steady_timer changed;  // Never expires. Cancelling it wakes `join`.
  std::list<asio::cancellation_signal> tasks;
  error outcome;
  bool ended = false;
};

scope::scope(const asio::any_io_executor& strand) : state_(std::make_shared<state>(strand)) {}

const asio::any_io_executor& scope::executor() const noexcept { return state_->strand; }

bool scope::ended() const noexcept { return state_->ended; }

void scope::spawn(asio::awaitable<void> task) {
  if (state_->ended) return;
  const auto signal = state_->tasks.emplace(state_->tasks.end());
  const auto on_exit = [s = state_, signal](const std::exception_ptr& thrown) {
    if (thrown) s->end(to_error(thrown));
    // Erase the signal later: it holds the coroutine's cancellation state, which is still in use.
    asio::post(s->strand, [s, signal] {
      s->tasks.erase(signal);
      s->changed.cancel();
    });
  };
  asio::co_spawn(state_->strand, start_later(std::move(task)),
                 asio::bind_cancellation_slot(signal->slot(), on_exit));
}

void scope::end(error outcome) { state_->end(std::move(outcome)); }

asio::awaitable<error> scope::join() {
  const bool throws = co_await asio::this_coro::throw_if_cancelled();
  co_await asio::this_coro::throw_if_cancelled(false);
  const asio::cancellation_state cancellation = co_await asio::this_coro::cancellation_state;
  while (true) {
    if (cancellation.cancelled() != asio::cancellation_type::none) end(error(errc::cancelled));
    if (state_->ended && state_->tasks.empty()) break;
    co_await state_->changed.async_wait(asio::as_tuple);
  }
  co_await asio::this_coro::throw_if_cancelled(throws);
  co_return state_->outcome;
}

asio::awaitable<void> sleep_for(std::chrono::nanoseconds delay) {
  asio::steady_timer timer(co_await asio::this_coro::executor, after(clock::now(), delay));
  co_await timer.async_wait();
}

asio::awaitable<void> first_of(asio::awaitable<void> one, asio::awaitable<void> other) {
  scope race(co_await asio::this_coro::executor);
  race.spawn(then_end(std::move(one), race));
  race.spawn(then_end(std::move(other), race));
  const error cause = co_await race.join();
  if (cause) throw exception(cause);
}

asio::awaitable<void> backoff::wait() {
  return sleep_for(std::exchange(delay_, std::min(2 * delay_, std::chrono::milliseconds(100))));
}

asio::awaitable<void> notifier::wait() {
  co_await timer_.async_wait(asio::as_tuple);
  const asio::cancellation_state cancellation = co_await asio::this_coro::cancellation_state;
  if (cancellation.cancelled() != asio::cancellation_type::none) {
    throw exception(error(errc::cancelled));
  }
}

}  // namespace convene::core
