#include <atomic>
#include <thread>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include <convene/convene.hpp>

#include "support/loop.hpp"
#include "support/pairs.hpp"

namespace convene::test {
namespace {

using Catch::Matchers::ContainsSubstring;
using namespace asio::experimental::awaitable_operators;

static_assert(std::is_same_v<decltype(communicator().barrier(eager)), pending<>>);
static_assert(std::is_same_v<decltype(connect(asio::any_io_executor(), config(), eager)),
                             pending<communicator>>);
static_assert(!std::is_copy_constructible_v<pending<>> &&
              std::is_nothrow_move_constructible_v<pending<>>);

struct tokens : two_ranks {
  template <class Body>
  void run_coroutine(Body body) {
    auto done = asio::co_spawn(io, body, asio::use_future);
    run();
    done.get();
  }

  /// Rank 1 joins one all-reduce.
  void second_rank_joins() { world[1].all_reduce(theirs, theirs, asio::detached); }

  std::array<int, 1> ours{1};
  std::array<int, 1> theirs{2};
};

TEST_CASE_METHOD(tokens, "a bare co_await throws convene::exception") {
  const auto body = [&]() -> asio::awaitable<void> { co_await world[0].broadcast(ours, 5); };
  CHECK_THROWS_AS(run_coroutine(body), exception);
}

TEST_CASE_METHOD(tokens, "as_tuple gives the error") {
  run_coroutine([&]() -> asio::awaitable<void> {
    const auto [e] = co_await world[0].barrier({.timeout = 1ms}, asio::as_tuple);
    CHECK(e == errc::timed_out);
    CHECK(e.message() == "barrier: rank 0 timed out after 1 ms, waiting for rank 1");
  });
}

TEST_CASE("the longest durations wait, as options and as settings") {
  config settings;
  settings.timeout = std::chrono::hours::max();
  settings.liveness = std::chrono::seconds::max();
  settings.connect_timeout = std::chrono::milliseconds::max();
  asio::io_context io;
  const auto world = make_pair_of_ranks(io, every_link(), settings);
  const std::array waiting{world[0].barrier(eager),
                           world[0].barrier({.timeout = std::chrono::seconds::max()}, eager)};
  io.run_for(60ms);
  CHECK((!waiting[0].ready() && !waiting[1].ready()));
}

TEST_CASE_METHOD(tokens, "use_future gives the result or throws") {
  second_rank_joins();
  auto good = world[0].all_reduce(ours, ours, asio::use_future);
  auto bad = world[0].send(ours, 9, asio::use_future);
  run();
  CHECK_NOTHROW(good.get());
  CHECK(ours[0] == 3);
  CHECK_THROWS_WITH(bad.get(), ContainsSubstring("the peer is 9"));
}

TEST_CASE_METHOD(tokens, "cancel_after cancels only what is late") {
  second_rank_joins();
  run_coroutine([&]() -> asio::awaitable<void> {
    co_await world[0].all_reduce(ours, ours, asio::cancel_after(1h));
    const auto [e] = co_await world[0].barrier(asio::cancel_after(1ms, asio::as_tuple));
    CHECK(e == errc::cancelled);
  });
  CHECK(ours[0] == 3);
}

TEST_CASE_METHOD(tokens, "the awaitable operators race and join operations") {
  run_coroutine([&]() -> asio::awaitable<void> {
    co_await (world[0].all_reduce(ours, ours, asio::use_awaitable) &&
              world[1].all_reduce(theirs, theirs, asio::use_awaitable));
    CHECK(ours[0] == 3);
    asio::steady_timer timer(io, 1ms);
    const auto winner = co_await (world[0].recv(ours, 1, asio::use_awaitable) ||
                                  timer.async_wait(asio::use_awaitable));
    CHECK(winner.index() == 1);
  });
}

TEST_CASE_METHOD(tokens, "a parallel group cancels the rest at the first error") {
  run_coroutine([&]() -> asio::awaitable<void> {
    auto group =
        asio::experimental::make_parallel_group(world[0].recv(ours, 1), world[0].send(theirs, 7));
    const auto [order, first, second] =
        co_await group.async_wait(asio::experimental::wait_for_one_error(), asio::deferred);
    CHECK(order[0] == 1);
    CHECK(first == errc::cancelled);
    CHECK(second == errc::invalid_argument);
  });
}

TEST_CASE_METHOD(tokens, "total cancellation is ignored, and a late one is harmless") {
  asio::cancellation_signal signal;
  std::optional<error> outcome;
  world[0].all_reduce(ours, ours, asio::bind_cancellation_slot(signal.slot(), store_in(outcome)));
  signal.emit(asio::cancellation_type::total);
  second_rank_joins();
  run();
  CHECK(succeeded(outcome));
  world[0].barrier(store_in(outcome));
  signal.emit(asio::cancellation_type::terminal);
  world[1].barrier(asio::detached);
  run();
  CHECK(succeeded(outcome));
}

TEST_CASE_METHOD(tokens, "eager starts at once, and can be waited for after it has ended") {
  const pending<> started = world[0].all_reduce(ours, ours, eager);
  CHECK_FALSE(started.ready());
  second_rank_joins();
  run();
  CHECK(started.ready());
  CHECK(ours[0] == 3);

  std::optional<error> outcome;
  started.wait(store_in(outcome));
  CHECK_FALSE(outcome);
  run();
  CHECK(succeeded(outcome));
}

TEST_CASE_METHOD(tokens, "waiting for an ended operation does not need its loop") {
  const pending<> started = world[0].all_reduce(ours, ours, eager);
  second_rank_joins();
  run();
  asio::io_context other;
  std::optional<error> outcome;
  started.wait(asio::bind_executor(other, store_in(outcome)));
  other.run_for(10s);
  CHECK(succeeded(outcome));
}

TEST_CASE_METHOD(tokens, "a cancelled wait cancels the operation") {
  run_coroutine([&]() -> asio::awaitable<void> {
    const pending<> started = world[0].all_reduce(ours, ours, eager);
    const auto [e] = co_await started.wait(asio::cancel_after(1ms, asio::as_tuple));
    CHECK(e == errc::cancelled);
    CHECK(started.ready());
  });
}

TEST_CASE_METHOD(tokens, "a wait keeps a dropped pending going") {
  std::optional<error> outcome;
  world[0].all_reduce(ours, ours, eager).wait(store_in(outcome));
  second_rank_joins();
  run();
  CHECK(succeeded(outcome));
}

/// A barrier and then, however that has ended, a send, as one composed operation.
pending<> barrier_then_send(const communicator& rank, const_tensor_view data) {
  return asio::async_compose<const eager_t&, void(error)>(
      [rank, data, step = 0](auto& self, error e = {}) mutable {
        if (step == 2) return self.complete(std::move(e));
        // Each operation is made first, since moving `self` moves the captures.
        if (step++ == 0) return rank.barrier()(std::move(self));
        rank.send(data, 1)(std::move(self));
      },
      eager, rank.get_executor());
}

TEST_CASE("dropping a composed operation waits until its buffers are free") {
  /// It lets go of a cancelled operation a little later, on another thread.
  struct slow_to_cancel final : backend {
    std::string_view name() const override { return "slow"; }
    bool supports(const arguments& /*args*/) const override { return true; }
    void start(const operation& op) override {
      op.kind == operation_kind::barrier ? op.finish() : held.push_back(op);
    }
    void cancel(const operation& op) noexcept override {
      threads.emplace_back([this, op] {
        std::this_thread::sleep_for(20ms);
        if (op.kind == operation_kind::send) sender_let_go = true;
        op.finish(error(errc::cancelled));
      });
    }
    std::vector<operation> held;
    std::atomic<bool> sender_let_go = false;
    std::vector<std::jthread> threads;
  };
  asio::io_context io;
  config settings;
  const auto slow = std::make_shared<slow_to_cancel>();
  settings.backend = slow;
  const auto world = local_world(io.get_executor(), 2, settings);
  std::array<std::array<int, 1>, 2> data{};
  pending<> composed = barrier_then_send(world[0], data[0]);
  const std::array others{world[1].barrier(eager), world[1].recv(data[1], 0, eager)};
  REQUIRE(run_until(io, [&] { return slow->held.size() == 2; }));
  composed = {};
  CHECK(slow->sender_let_go);
  REQUIRE(run_until(io, [&] { return others[1].ready(); }));
  slow->threads.clear();
}

TEST_CASE("a composed operation that has been dropped takes no more steps") {
  asio::io_context io;
  const auto world = local_world(io.get_executor(), 2);
  std::array data{1};
  world[1].barrier(asio::detached);
  static_cast<void>(barrier_then_send(world[0], data));
  data[0] = 2;
  std::array got{0};
  world[1].recv(got, 0, {.timeout = 50ms}, asio::detached);
  io.run();
  CHECK(got[0] == 0);
}

TEST_CASE_METHOD(tokens, "wait_all drains every operation, and then reports the first error") {
  std::vector<pending<>> started;
  started.push_back(world[0].recv(ours, 1, eager));
  started.push_back(world[0].recv({}, 1, {.tag = 1, .timeout = 1ms}, eager));
  started.push_back(world[0].send(ours, 9, eager));
  std::optional<error> outcome;
  wait_all(started, store_in(outcome));
  while (!started[1].ready()) io.run_one();
  io.poll();
  CHECK_FALSE(outcome);
  world[1].send(theirs, 0, asio::detached);
  run();
  CHECK(outcome == errc::timed_out);
  CHECK(ours[0] == 2);
}

TEST_CASE_METHOD(tokens, "a cancelled wait_all cancels them all") {
  run_coroutine([&]() -> asio::awaitable<void> {
    std::vector<pending<>> started;
    co_await wait_all(started);
    started.push_back(world[0].barrier(eager));
    started.push_back(world[0].recv(ours, 1, eager));
    const auto [e] = co_await wait_all(started, asio::cancel_after(1ms, asio::as_tuple));
    CHECK(e == errc::cancelled);
    CHECK(started[1].ready());
  });
}

TEST_CASE_METHOD(tokens, "a pending carries a result") {
  run_coroutine([&]() -> asio::awaitable<void> {
    std::vector<pending<communicator>> started;
    started.push_back(connect(io.get_executor(), config(), eager));
    started.push_back(connect(io.get_executor(), config(), eager));
    const communicator first = co_await started[0].wait();
    CHECK(first.size() == 1);
    const std::vector<communicator> all = co_await wait_all(started);
    CHECK_FALSE(all.at(0));
    CHECK(all.at(1).size() == 1);
  });
}

TEST_CASE_METHOD(tokens, "empty handles are errors") {
  run_coroutine([&]() -> asio::awaitable<void> {
    const pending<> empty;
    const auto [e] = co_await empty.wait(asio::as_tuple);
    CHECK(e == errc::invalid_argument);
  });
  CHECK_THROWS_WITH(communicator().barrier(), "barrier: the communicator is empty");
  CHECK(communicator().size() == 0);
}

TEST_CASE_METHOD(two_ranks, "a handler may be bound to any kind of strand") {
  asio::io_context other;
  const auto erased = asio::make_strand(asio::any_io_executor(other.get_executor()));
  asio::io_context::strand classic(other);
  int at_home = 0;
  const auto bound_to = [&](const auto& strand) {
    return asio::bind_executor(
        strand, [&](const error& e) { at_home += !e && strand.running_in_this_thread() ? 1 : 0; });
  };
  world[0].barrier(bound_to(erased));
  other.poll();
  CHECK_FALSE(other.stopped());  // The pending handler is work for it.
  world[1].barrier(bound_to(classic));
  run();
  other.run();
  CHECK(at_home == 2);
}

}  // namespace
}  // namespace convene::test
