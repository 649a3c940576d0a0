// The mutex and the condition, against what asyncio's do.

#include <thread>

#include <catch2/generators/catch_generators.hpp>

#include "support/calls.hpp"

namespace convene::test {
namespace {

using locking = observed<mutex::guard>;

struct with_condition : one_loop {
  mutex::guard take() {
    locking call;
    m.lock(call.token());
    settle();
    REQUIRE(call.succeeded());
    return std::move(call.value);
  }

  struct waiter : observed<> {
    mutex::guard guard;
  };

  waiter& add_waiter(const options& opts = {}) {
    waiter& w = waiters.emplace_back();
    w.guard = take();
    c.wait(w.guard, opts, w.token());
    return w;
  }

  /// Lets each waiter that has woken release the lock, and returns which did, in order.
  std::vector<std::size_t> wake_ups() {
    std::vector<std::size_t> order;
    for (bool any = true; std::exchange(any, false);) {
      settle();
      for (std::size_t i = 0; i < waiters.size() && !any; ++i) {
        if (waiters[i].waits() || !waiters[i].guard) continue;
        CHECK(m.locked());
        waiters[i].guard.unlock();
        order.push_back(i);
        any = true;
      }
    }
    return order;
  }

  mutex m{ex};
  condition c{m};
  std::deque<waiter> waiters;
};

using indices = std::vector<std::size_t>;

TEST_CASE_METHOD(with_condition, "a free lock is taken at once, and the handler runs later") {
  locking first;
  m.lock(first.token());
  CHECK(m.locked());
  CHECK(first.waits());
  settle();
  CHECK(first.value);
  first.value = {};
  CHECK_FALSE(m.locked());
}

TEST_CASE_METHOD(with_condition, "the lock is first in, first out, and nobody overtakes") {
  mutex::guard held = take();
  std::array<locking, 3> queue;
  m.lock(queue[0].token());  // It is not reentrant: this is the holder's own thread.
  m.lock(queue[1].token());
  settle();
  held.unlock();
  CHECK_FALSE(m.locked());  // Until the first waiter runs.
  m.lock(queue[2].token());
  for (std::size_t i = 0; i < queue.size(); ++i) {
    settle();
    for (std::size_t j = i; j < queue.size(); ++j) CHECK(queue[j].succeeded() == (j == i));
    // It has no owner.
    std::thread([&] { queue[i].value.unlock(); }).join();
  }
}

TEST_CASE_METHOD(with_condition, "releasing a guard that holds nothing is an error") {
  mutex::guard held = take();
  mutex::guard moved = std::exchange(held, {});
  CHECK(code_thrown_by([&] { held.unlock(); }) == errc::invalid_argument);
  CHECK(m.locked());
  moved.unlock();
  CHECK(code_thrown_by([&] { moved.unlock(); }) == errc::invalid_argument);
}

TEST_CASE_METHOD(with_condition, "a cancelled waiter leaves the lock to the next") {
  const bool chosen_first = GENERATE(false, true);
  const auto type = GENERATE(asio::cancellation_type::terminal, asio::cancellation_type::total);
  mutex::guard held = take();
  std::array<locking, 2> queue;
  for (locking& call : queue) m.lock(call.token());
  if (chosen_first) held.unlock();
  queue[0].cancel(type);
  held = {};
  settle();
  CHECK(queue[0].failed(errc::cancelled));
  CHECK_FALSE(queue[0].value);
  CHECK(queue[1].value);
}

TEST_CASE_METHOD(with_condition, "waiting for a lock can time out") {
  const mutex::guard held = take();
  locking late;
  m.lock({.timeout = 1ms}, late.token());
  run_until_end_of(late);
  CHECK(late.failed(errc::timed_out));
  CHECK(late.message() == "mutex: timed out after 1 ms");
}

TEST_CASE_METHOD(with_condition, "the earlier of a deadline and a timeout ends a wait") {
  using clock = std::chrono::steady_clock;
  mutex::guard held = take();
  std::array<locking, 4> calls;
  const clock::time_point soon = clock::now() + 3ms;
  m.lock({.timeout = 1h, .deadline = soon}, calls[0].token());
  m.lock({.timeout = 1ms, .deadline = soon + 1h}, calls[1].token());
  m.lock({.deadline = clock::time_point::min()}, calls[2].token());
  m.lock({.deadline = clock::time_point::max()}, calls[3].token());
  run_until_end_of(calls[0]);
  CHECK((calls[0].failed(errc::timed_out) && clock::now() >= soon));
  run_until_end_of(calls[1]);
  CHECK(calls[1].message() == "mutex: timed out after 1 ms");
  CHECK(calls[2].failed(errc::timed_out));
  CHECK(calls[3].waits());
  held.unlock();
  settle();
  REQUIRE(calls[3].succeeded());

  observed<> waiting;
  c.wait(calls[3].value, [] { return false; }, {.deadline = clock::now() + 1ms}, waiting.token());
  run_until_end_of(waiting);
  CHECK(waiting.failed(errc::timed_out));
}

TEST_CASE_METHOD(with_condition, "a lock that nobody takes delivery of is released") {
  static_cast<void>(m.lock(eager));
  settle();
  CHECK_FALSE(m.locked());
}

TEST_CASE_METHOD(with_condition, "a condition owns a lock or shares one") {
  const condition own(ex);
  const condition sibling(m);
  waiter& w = add_waiter();
  const mutex::guard held = take();
  CHECK((c.locked() && sibling.locked() && !own.locked()));
  sibling.notify_all();
  settle();
  CHECK(w.waits());
  w.cancel();
}

TEST_CASE_METHOD(with_condition, "wait and notify need the lock") {
  CHECK(code_thrown_by([&] { c.notify(); }) == errc::invalid_argument);
  CHECK(code_thrown_by([&] { c.notify_all(); }) == errc::invalid_argument);
  locking other;
  mutex(ex).lock(other.token());
  settle();
  mutex::guard empty;
  waiter& first = add_waiter();
  for (mutex::guard* wrong : {&empty, &other.value, &first.guard}) {
    std::array<observed<>, 2> calls;
    c.wait(*wrong, calls[0].token());
    c.wait(*wrong, [] { return true; }, calls[1].token());
    settle();
    for (const auto& call : calls) CHECK(call.failed(errc::invalid_argument));
  }
  first.cancel();
  CHECK(wake_ups() == indices{0});
}

TEST_CASE_METHOD(with_condition, "notify wakes the oldest that are neither woken nor cancelled") {
  for (int i = 0; i < 6; ++i) add_waiter();
  CHECK_FALSE(m.locked());
  mutex::guard held = take();
  waiters[1].cancel();
  c.notify(0);
  c.notify();
  c.notify(2);
  CHECK(wake_ups().empty());  // It has kept the lock.
  held.unlock();
  CHECK(wake_ups() == indices{1, 0, 2, 3});
  held = take();
  c.notify_all();
  held.unlock();
  CHECK(wake_ups() == indices{4, 5});
  for (std::size_t i = 0; i < waiters.size(); ++i) CHECK(waiters[i].succeeded() == (i != 1));
}

TEST_CASE_METHOD(with_condition, "a notification is not remembered") {
  {
    const mutex::guard held = take();
    c.notify(5);
  }
  waiter& w = add_waiter();
  CHECK(wake_ups().empty());
  w.cancel();
  CHECK(wake_ups() == indices{0});
}

TEST_CASE_METHOD(with_condition, "a wait that has ended in error first takes the lock again") {
  const bool times_out = GENERATE(false, true);
  waiter& w = waiters.emplace_back();
  w.guard = take();
  locking other;
  m.lock(other.token());
  c.wait(w.guard, {.timeout = times_out ? 1ms : forever}, w.token());
  std::this_thread::sleep_for(2ms);
  settle();
  for (int again = 0; again < 3; ++again) {
    w.cancel();
    settle();
    CHECK(w.waits());
  }
  other.value.unlock();
  CHECK(wake_ups() == indices{0});
  CHECK(w.failed(times_out ? errc::timed_out : errc::cancelled));
}

TEST_CASE_METHOD(with_condition, "a cancellation wins over a notification, and passes it on") {
  for (int i = 0; i < 4; ++i) add_waiter();
  mutex::guard held = take();
  c.notify();
  waiters[0].cancel();
  waiters[0].cancel();
  waiters[1].cancel();
  held.unlock();
  CHECK(wake_ups() == indices{0, 1, 2});
  CHECK((waiters[0].failed(errc::cancelled) && waiters[1].failed(errc::cancelled)));
  CHECK(waiters[2].succeeded());
  waiters[3].cancel();
  wake_ups();
}

TEST_CASE_METHOD(with_condition, "a predicate that is true at first never lets the lock go") {
  mutex::guard held = take();
  locking other;
  m.lock(other.token());
  observed<> call;
  c.wait(held, [] { return true; }, call.token());
  settle();
  CHECK(call.succeeded());
  CHECK(other.waits());
  held.unlock();
  settle();
}

TEST_CASE_METHOD(with_condition, "a predicate is tested with the lock after each wake-up") {
  std::optional<int> answer;
  int tests = 0;
  const auto test = [&] {
    CHECK(m.locked());
    ++tests;
    return answer;
  };
  mutex::guard guard = take();
  observed<std::optional<int>> call;
  c.wait(guard, test, call.token());
  for (int round = 1; round <= 3; ++round) {
    settle();
    CHECK((tests == round && call.waits()));
    const mutex::guard held = take();
    if (round == 3) answer = 42;
    c.notify();
  }
  settle();
  CHECK(call.succeeded());
  CHECK(call.value == 42);
}

TEST_CASE_METHOD(with_condition, "one timeout covers all the waits for a predicate") {
  mutex::guard guard = take();
  observed<> call;
  c.wait(guard, [] { return false; }, {.timeout = 20ms}, call.token());
  for (int wake_up = 0; call.waits(); ++wake_up) {
    REQUIRE(wake_up < 100);
    m.lock([this](const error& /*none*/, mutex::guard /*held*/) { c.notify(); });
    io.restart();
    io.run_for(1ms);
  }
  CHECK(call.message() == "condition: timed out after 20 ms");
  guard.unlock();
  settle();
}

TEST_CASE_METHOD(with_condition, "a cancellation between two waits for a predicate is not lost") {
  waiter& first = waiters.emplace_back();
  first.guard = take();
  int tests = 0;
  const auto test = [&] {
    if (++tests == 2) first.cancel();
    return false;
  };
  c.wait(first.guard, test, first.token());
  add_waiter();
  {
    const mutex::guard held = take();
    c.notify();
  }
  CHECK(wake_ups() == indices{0, 1});
  CHECK(first.failed(errc::cancelled));
}

TEST_CASE_METHOD(with_condition, "what a predicate throws is the wait's error") {
  mutex::guard guard = take();
  observed<> call;
  c.wait(guard, []() -> bool { throw std::range_error("oh no"); }, call.token());
  settle();
  CHECK(call.message() == "condition: the predicate threw: oh no");
  CHECK(m.locked());
}

TEST_CASE_METHOD(with_condition, "dropping the guard of a wait cancels it, and spares the holder") {
  waiter& w = add_waiter();
  mutex::guard held = take();
  w.guard.unlock();
  settle();
  CHECK(m.locked());
  held.unlock();
  settle();
  CHECK(w.failed(errc::cancelled));
  CHECK_FALSE(m.locked());
}

TEST_CASE_METHOD(with_condition, "a predicate is not called once its wait has been cancelled") {
  mutex::guard guard = take();
  bool called = false;
  pending<> started = c.wait(guard, [&] { return called = true; }, eager);
  GENERATE(false, true) ? guard.unlock() : static_cast<void>(started = {});
  settle();
  CHECK(io.stopped());
  CHECK_FALSE((called || guard || m.locked()));
}

TEST_CASE_METHOD(with_condition, "cancelling a wait on another thread outlasts its predicate") {
  mutex::guard guard = take();
  std::atomic<int> stage = 0;
  const auto slow = [&] {
    stage = 1;
    std::this_thread::sleep_for(20ms);
    stage = m.locked() ? 2 : -1;
    return false;
  };
  pending<> started = c.wait(guard, slow, eager);
  io.restart();
  const std::jthread loop([this] { io.run(); });
  while (stage == 0) std::this_thread::yield();
  GENERATE(false, true) ? guard.unlock() : static_cast<void>(started = {});
  CHECK(stage == 2);
}

TEST_CASE_METHOD(with_condition, "a wait that is cancelled before it has waited wakes nobody") {
  waiter& other = add_waiter();
  mutex::guard guard = take();
  observed<> call;
  c.wait(guard, [] { return false; }, call.token());
  call.cancel();
  settle();
  CHECK(call.failed(errc::cancelled));
  guard.unlock();
  CHECK(wake_ups().empty());
  other.cancel();
  wake_ups();
}

asio::awaitable<void> wait_for_odd_predicates(condition c) {
  const auto guard = co_await c.lock();
  std::vector<bool> bits{true};
  co_await c.wait(guard, [&] { return bits[0]; });
  const auto bound = std::bind(std::equal_to(), 1, 1);  // NOLINT(modernize-avoid-bind)
  co_await c.wait(guard, bound);
  const auto* pointer = co_await c.wait(guard, [&] { return &bits; });
  CHECK(pointer == &bits);
}

TEST_CASE_METHOD(with_condition, "a predicate may be a bound function, or return a proxy") {
  run(wait_for_odd_predicates(c));
}

asio::awaitable<void> wait_for_ever(condition c, std::shared_ptr<int> /*alive*/) {
  auto guard = co_await c.lock();
  co_await c.wait(guard);
  FAIL("it was woken");
}

TEST_CASE("destroying the context destroys those who wait, and handles outlive it") {
  auto io = std::make_unique<asio::io_context>();
  const condition c(io->get_executor());
  const barrier b(io->get_executor(), 2);
  const auto alive = std::make_shared<int>();
  for (int i = 0; i < 2; ++i) asio::co_spawn(*io, wait_for_ever(c, alive), asio::detached);
  io->poll();
  locking held;
  c.lock(held.token());
  c.lock([alive](const error& /*e*/, mutex::guard /*g*/) { FAIL("it got the lock"); });
  b.wait([alive](const error& /*e*/, std::size_t /*index*/) { FAIL("it passed"); });
  io->poll();
  io.reset();
  CHECK(alive.use_count() == 1);
  c.notify();
  held.value.unlock();
  b.wait([alive](const error& /*e*/, std::size_t /*index*/) { FAIL("it passed"); });
  CHECK(alive.use_count() == 1);
}

}  // namespace
}  // namespace convene::test
