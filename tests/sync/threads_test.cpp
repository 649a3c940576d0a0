// Coroutines on many threads and executors, and what lasts through a million rounds.

#include <malloc.h>

#include <barrier>
#include <thread>

#include <catch2/generators/catch_generators.hpp>

#include "support/calls.hpp"
#include "support/memory.hpp"
#include "support/oracle.hpp"

namespace convene::test {
namespace {

using namespace asio::experimental::awaitable_operators;
using task = asio::awaitable<void>;

/// Catch's assertions are not for threads.
void verify(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

/// A loop with four threads, and a pool beside it. Each coroutine has a strand of one of them.
struct many_threads {
  void spawn(const std::function<task(int)>& body, int count) {
    for (int i = 0; i < count; ++i) {
      asio::any_io_executor& home = strands.emplace_back(asio::make_strand(io));
      if (i % 3 == 2) home = asio::make_strand(pool);
      results.push_back(asio::co_spawn(home, body(i), asio::use_future));
    }
  }

  void run() {
    std::vector<std::jthread> threads;
    auto work = asio::make_work_guard(io);
    while (threads.size() < 4) threads.emplace_back([this] { io.run(); });
    for (auto& result : results) CHECK_NOTHROW(result.get());
    work.reset();
    pool.join();
  }

  asio::io_context io;
  asio::thread_pool pool{1};
  asio::any_io_executor ex = io.get_executor();
  // Asio counts references to these with a fence, which ThreadSanitizer cannot follow. So the last
  // goes only once the threads have ended.
  std::vector<asio::any_io_executor> strands;
  std::vector<std::future<void>> results;
};

/// Now and then so short that it races with what it limits.
std::chrono::nanoseconds random_timeout(std::uint64_t& dice) {
  dice = mix(dice);
  return dice % 3 == 0 ? std::chrono::microseconds(dice % 100) : 1h;
}

task count_under(mutex m, int& total, std::uint64_t dice) {
  for (int done = 0; done < 500;) {
    const auto [e, guard] =
        co_await m.lock(asio::cancel_after(random_timeout(dice), asio::as_tuple));
    if (e) continue;
    const int before = total;
    co_await asio::post(asio::deferred);
    total = before + 1;
    ++done;
  }
}

TEST_CASE_METHOD(many_threads, "a mutex excludes across threads, whatever is cancelled") {
  const mutex m(ex);
  int total = 0;
  spawn([&](int i) { return count_under(m, total, static_cast<std::uint64_t>(i)); }, 6);
  run();
  CHECK(total == 3000);
}

/// One item at a time, with one notification for each, so losing one would stop everything.
struct one_slot_queue {
  explicit one_slot_queue(const asio::any_io_executor& ex) : lock(ex), full(lock), empty(lock) {}

  task produce() {
    auto guard = co_await lock.lock();
    for (int i = 1; i <= 2000; ++i) {
      item = i;
      full.notify();
      co_await empty.wait(guard, [this] { return !item; });
    }
    over = true;
    full.notify_all();
  }

  /// Consumer 0 never times out. The others do at random, and then wait until the item is taken.
  task consume(int who) {
    auto dice = static_cast<std::uint64_t>(who);
    auto guard = co_await lock.lock();
    while (!over) {
      const auto timeout = who == 0 ? 1h : random_timeout(dice);
      const auto [e] = co_await full.wait(
          guard, [this] { return over || item; }, asio::cancel_after(timeout, asio::as_tuple));
      if (e) co_await wait_until_empty(guard);
      if (e || !item) continue;
      sum += *std::exchange(item, std::nullopt);
      empty.notify_all();
    }
  }

  task wait_until_empty(mutex::guard& guard) {
    co_await empty.wait(guard, [this] { return !item; });
  }

  mutex lock;
  condition full;
  condition empty;
  std::optional<int> item;
  bool over = false;
  int sum = 0;
};

TEST_CASE_METHOD(many_threads, "no notification is lost to a cancellation on another thread") {
  one_slot_queue queue(ex);
  spawn([&](int i) { return i == 5 ? queue.produce() : queue.consume(i); }, 6);
  run();
  CHECK(queue.sum == 2000 * 2001 / 2);
}

struct three_barriers {
  three_barriers(const asio::any_io_executor& ex, int parties)
      : plain(ex, parties), keyed(ex, parties), reducing(ex, parties) {}

  barrier plain;
  keyed_barrier<std::string> keyed;
  reduce_barrier reducing;
};

/// Each wait is tried again until it succeeds, which keeps the parties in step only if they all
/// have one outcome.
task wait_repeatedly(three_barriers at, int party, std::atomic<std::size_t>& index_counts) {
  const int parties = at.plain.parties();
  auto dice = static_cast<std::uint64_t>(party);
  for (int round = 0; round < 200; ++round) {
    for (error e(errc::timed_out); e;) {
      std::size_t index = 0;
      std::tie(e, index) =
          co_await at.plain.wait({.timeout = random_timeout(dice)}, asio::as_tuple);
      index_counts += e ? 0 : std::size_t{1} << (12 * index);
    }
    const std::string expected(50, static_cast<char>(round));
    for (std::string got; got != expected;) {
      std::optional<std::string> brought;
      if (party == round % parties) brought = expected;
      error e;
      std::tie(e, got) = co_await at.keyed.wait(
          0, party, brought, asio::cancel_after(random_timeout(dice), asio::as_tuple));
      verify(e ? e == errc::cancelled : got == expected, "the payload of this round");
    }
    for (tensor sum; sum.empty();) {
      const std::vector input(round % 20 == 0 ? 40000 : 3, round);
      const auto timeout = asio::cancel_after(100 * random_timeout(dice), asio::as_tuple);
      error e;
      std::tie(e, sum) = co_await at.reducing.wait(0, party, input, reduce_op::sum, timeout);
      verify(e ? e == errc::cancelled : sum.as<int>().back() == round * parties,
             "this round's sum");
    }
  }
}

TEST_CASE_METHOD(many_threads, "barriers keep threads in step while parties leave at random") {
  const three_barriers at(ex, 5);
  std::atomic<std::size_t> index_counts = 0;
  spawn([&](int party) { return wait_repeatedly(at, party, index_counts); }, 5);
  run();
  CHECK(index_counts == 200 * std::size_t{0x001'001'001'001'001});
}

TEST_CASE_METHOD(one_loop, "a barrier knows whether it is broken after abort has raced reset") {
  const barrier b(ex, 1);
  std::barrier<> together(2);
  std::atomic<bool> enough = false;
  const std::jthread other([&] {
    while (together.arrive_and_wait(), !enough) {
      b.reset();
      together.arrive_and_wait();
    }
  });
  int wrong = 0;
  // On a busy machine each try may take a time slice.
  const auto limit = std::chrono::steady_clock::now() + 2s;
  for (int i = 0; i < 20000 && std::chrono::steady_clock::now() < limit; ++i) {
    together.arrive_and_wait();
    b.abort();
    together.arrive_and_wait();
    b.wait([&](const error& e, std::size_t /*index*/) { wrong += b.broken() != !!e ? 1 : 0; });
    settle();
  }
  enough = true;
  together.arrive_and_wait();
  CHECK(wrong == 0);
}

TEST_CASE_METHOD(many_threads, "handlers and predicates run on their own executors") {
  const three_barriers at(ex, 1);
  const condition c(ex);
  const auto body = [&](int /*i*/) -> task {
    const auto at_home = [&] { return pool.get_executor().running_in_this_thread(); };
    auto guard = co_await c.lock();
    verify(at_home(), "lock");
    int tests = 0;
    co_await c.wait(guard, [&] { return ++tests > 0 && at_home(); }, {.timeout = 60s});
    verify(at_home() && tests == 1, "the predicate");
    co_await at.plain.wait();
    verify(at_home(), "barrier");
    co_await at.keyed.wait(0, 0, "x");
    verify(at_home(), "keyed_barrier");
  };
  results.push_back(asio::co_spawn(pool, body(0), asio::use_future));
  run();
}

task use_every_token(asio::any_io_executor ex) {
  const three_barriers at(ex, 2);
  const auto [first, second] =
      co_await (at.plain.wait(asio::use_awaitable) && at.plain.wait(asio::use_awaitable));
  CHECK(first + second == 1);

  asio::steady_timer timer(ex, 1ms);
  const auto race = co_await (at.keyed.wait(1, 0, "lost", asio::use_awaitable) ||
                              timer.async_wait(asio::use_awaitable));
  CHECK((race.index() == 1 && at.keyed.waiting() == 0));

  auto lazy = at.keyed.wait(1, 0, std::string(100, 'x'));
  CHECK(at.keyed.waiting() == 0);
  const pending<std::string> other = at.keyed.wait(1, 1, std::nullopt, eager);
  const std::string got = co_await std::move(lazy);
  const std::string theirs = co_await other.wait();
  CHECK((got.size() == 100 && theirs == got));
}

TEST_CASE_METHOD(one_loop, "the barriers take Asio's tokens") { run(use_every_token(ex)); }

/// Every round has a key of its own. One in 16 follows a dropped wait and a spoiled round.
task go_round(three_barriers at, int party, std::uint64_t first, std::uint64_t end) {
  const std::array input{1};
  for (std::uint64_t key = first; key < end; ++key) {
    std::optional<std::string> brought;
    if (party == 0) brought = "payload";
    if (key % 16 == 0) {
      static_cast<void>(at.reducing.wait(~key - static_cast<std::uint64_t>(party), party, input,
                                         reduce_op::sum, eager));
      const auto [e, none] = co_await at.keyed.wait(key, party, "both", asio::as_tuple);
      verify(e == errc::mismatch, "a spoiled round");
    }
    co_await at.plain.wait();
    co_await at.keyed.wait(key, party, std::move(brought));
    co_await at.reducing.wait(key, party, input);
  }
}

TEST_CASE_METHOD(one_loop, "a million rounds leave memory flat") {
  const three_barriers at(ex, 2);
  const auto both = [&](std::uint64_t first, std::uint64_t end) {
    run(go_round(at, 0, first, end) && go_round(at, 1, first, end));
  };
  both(0, 1000);
  malloc_trim(0);  // Or a leak would fit in what earlier tests have freed.
  const std::ptrdiff_t before = memory_in_use();
  both(1000, 1000 + 1'000'000 / slowdown);
  CHECK(memory_in_use() - before < std::ptrdiff_t{1 << 20} / std::ptrdiff_t{slowdown});
}

}  // namespace
}  // namespace convene::test
