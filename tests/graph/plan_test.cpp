// Executing, failing, cancelling and ending.

#include <deque>
#include <thread>

#include <asio/bind_cancellation_slot.hpp>
#include <asio/steady_timer.hpp>
#include <asio/thread_pool.hpp>
#include <asio/use_future.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <convene/pending.hpp>

#include "graph/plans.hpp"

namespace convene::test {
namespace {

constexpr std::size_t large = 1 << 20;

/// An executor whose tasks run only when the test says.
struct held_back {
  task_site on(int rank) { return {rank, context.get_executor()}; }

  std::size_t release() {
    context.restart();
    return context.poll();
  }

  asio::io_context context;
};

struct cancellable : call_result {
  auto token() { return asio::bind_cancellation_slot(signal.slot(), handler()); }
  void cancel() { signal.emit(asio::cancellation_type::terminal); }

  asio::cancellation_signal signal;
};

/// It waits for an hour if its input is negative.
asio::awaitable<tensor> sleepy(tensor in) {
  asio::steady_timer timer(co_await asio::this_coro::executor, number_in(in) < 0 ? 1h : 0h);
  co_await timer.async_wait();
  co_return in;
}

TEST_CASE("a task may be any kind of function") {
  ranks r(2);
  graph g;
  const node x = g.input();
  const auto product = [](const_tensor_view a, tensor b) {
    return scalar(a.as<int>()[0] * number_in(b));
  };
  const auto count = [](std::vector<tensor> all) { return scalar(static_cast<int>(all.size())); };
  const node counted = g.task(
      1,
      [calls = 0, move_only = std::unique_ptr<int>()](const auto& /*in*/) mutable {
        return scalar(++calls);
      },
      x);
  g.output(
      {g.task(0, product, x, counted), g.task(1, sleepy, x), g.task(1, count, {x, x, counted})});
  g.output({x, x});
  r.start(g);
  r.execute(0);
  const tensor input = scalar(7);
  const call_result a = r.execute(input);
  REQUIRE(a.outputs.size() == 5);
  CHECK(number_in(a.outputs[0]) == 14);
  CHECK(number_in(a.outputs[1]) == 7);
  CHECK(number_in(a.outputs[2]) == 3);
  CHECK((a.outputs[3].data() == input.data() && a.outputs[4].data() == input.data()));
}

TEST_CASE("each rank runs its tasks in bind order, and never inside execute") {
  ranks r(2);
  std::string log;
  const auto recording = [&log](char name) {
    return [&log, name](const tensor& in) {
      log += {name, static_cast<char>('0' + number_in(in))};
      return in;
    };
  };
  graph g;
  const node x = g.input();
  const node first = g.task(0, recording('a'), x);
  const node late = g.task(0, recording('b'), g.task(1, sleepy, first));
  g.output({g.task(0, recording('c'), x), late});
  r.start(g);
  std::array<call_result, 2> results;
  r.plans[0].execute(scalar(1), results[0].handler());
  r.plans[0].execute(scalar(2), results[1].handler());
  CHECK(log.empty());
  r.run_until([&] { return results[1].failure.has_value(); });
  CHECK(log == "a1b1c1a2b2c2");
}

TEST_CASE("executions overlap up to the limit, and further ones wait") {
  ranks r(3);
  held_back slow;
  int begun = 0;
  const auto count = [&begun](const tensor& in) { return ++begun, in; };
  graph g;
  g.output(g.task(slow.on(2), same, g.task(1, count, g.input())));
  g.set_in_flight(3);
  r.start(g);
  std::deque<call_result> results(1000);
  for (int i = 0; call_result & a : results) r.plans[0].execute(scalar(i++), a.handler());
  r.settle();
  CHECK(begun == 3);
  CHECK(r.execute(0, {.timeout = 1ms}).is(errc::timed_out, "its turn with 3 in flight"));
  CHECK(r.execute(0, {.deadline = std::chrono::steady_clock::now() + 1ms}).is(errc::timed_out));
  slow.release();
  r.settle();
  CHECK((results[0].is(0) && !results[1].failure && begun == 4));
  while (slow.release() > 0) r.settle();
  for (int i = 0; const call_result& a : results) REQUIRE(a.is(i++));
}

TEST_CASE("a graph's reduction may be bitwise") {
  ranks r(2);
  graph g;
  const node x = g.input();
  g.output(g.all_reduce({g.task(0, same, x), g.task(1, add_one, x)}, {.op = reduce_op::bit_xor}));
  r.start(g);
  CHECK(r.value_for(5) == (5 ^ 6));
}

TEST_CASE("transfers and collectives go on while a task computes") {
  ranks r(3);
  held_back slow;
  int arrived = 0;
  const auto count = [&arrived](const tensor& in) { return ++arrived, in; };
  graph g;
  const node x = g.input();
  const std::vector<node> sums = g.all_reduce({g.task(1, same, x), g.task(2, same, x)});
  g.output({g.task(slow.on(1), same, x), g.task(0, count, sums[0]), sums[1]});
  r.start(g);
  call_result a;
  const auto alive = std::make_shared<int>();
  std::vector<int> memory(large, 4);
  r.plans[0].execute(scalar(1, large), a.handler());
  r.plans[0].execute(tensor(memory, alive), asio::detached);
  r.settle();
  CHECK((arrived == 1 && !a.failure));
  CHECK(alive.use_count() == 1);  // Rank 1 has received the next input too.
  slow.release();
  r.settle();
  CHECK(a.is(1));
}

TEST_CASE("a task's exception fails its execution only") {
  ranks r(3);
  const auto picky = [](const tensor& in) {
    if (number_in(in) == 1) throw std::runtime_error("no ones {}");
    if (number_in(in) == 2) throw exception(error(errc::closed, "no twos"));
    if (number_in(in) == 3) throw std::bad_alloc();
    if (number_in(in) == 4) throw 4;  // NOLINT(bugprone-*, hicpp-*)
    return number_in(in) == 5 ? tensor({nullptr, dtype::int32, shape(2)}, nullptr) : in;
  };
  const auto awaiting = [picky](tensor in) -> asio::awaitable<tensor> { co_return picky(in); };
  asio::thread_pool pool(1);
  task_site where{2, "picky"};
  if (GENERATE(false, true)) where.executor = pool.get_executor();
  graph g;
  const node x = g.input();
  const node risky = GENERATE(false, true) ? g.task(where, awaiting, x) : g.task(where, picky, x);
  int later = 0;
  const std::vector<node> sums = g.all_reduce({g.task(1, same, x), risky});
  g.output({g.task(0, [&later](const tensor& in) { return ++later, in; }, sums[0]), sums[1]});
  r.start(g);

  const call_result a = r.execute(1);
  CHECK(a.failure->message() == R"(execute: task "picky" (%1) on rank 2 threw: no ones {})");
  CHECK(std::ranges::equal(a.failure->ranks(), std::array{2}));
  CHECK(a.is(errc::invalid_argument));
  CHECK(r.execute(2).is(errc::closed, "on rank 2: no twos"));
  CHECK(r.execute(3).is(errc::limit_exceeded, "ran out of memory"));
  CHECK(r.execute(4).is(errc::invalid_argument, "on rank 2 threw"));
  CHECK(r.execute(5).is(errc::invalid_argument, "2 elements at a null pointer"));
  CHECK(later == 0);
  CHECK(r.value_for(6) == 12);
  CHECK((!r.served[1] && !r.served[2]));
}

TEST_CASE("shapes may change, unless they are static or differ in a collective") {
  ranks r(2);
  const auto sized = [](const tensor& in) {
    return scalar(1, static_cast<std::size_t>(number_in(in)));
  };
  graph g;
  const node x = g.input();
  const node varying = g.task({1, "sized"}, sized, x);
  g.output(varying);
  r.start(g);
  for (const int size : {2, 2, 0, 100000, 2, 2, 3, 100000, 100000, 3})
    CHECK(std::ssize(r.execute(size).outputs.at(0)) == size);

  graph fixed = g;
  fixed.set_static_shape(varying);
  fixed.set_static_shape(x);
  r.start(fixed);
  CHECK(r.value_for(2) == 1);
  CHECK(r.execute(3).is(errc::mismatch,
                        "on rank 1, the static shape of %1 is int32 [2] on the "
                        "host, but task \"sized\" (%1) gave int32 [3]"));
  CHECK(r.execute(scalar(2, 2)).is(errc::mismatch, "the static shape of %0"));
  CHECK(r.value_for(2) == 1);

  g.output(g.all_reduce({g.task(0, same, x), varying}));
  r.start(g);
  CHECK(r.execute(2).is(errc::mismatch, "execute: all_reduce sum (%3, %4): rank 0 has shape [1]"));
  CHECK(r.value_for(1) == 1);
}

TEST_CASE("a large tensor's memory is reused only once it has been dropped") {
  ranks r(2);
  r.start(relay(1, same));
  r.execute(scalar(0, large));
  std::vector<tensor> held;
  for (int i = 1; i <= 40; ++i) held.push_back(r.execute(scalar(i, large / 8)).outputs.at(0));
  const void* const place = std::exchange(held[20], scalar(21)).data();
  const tensor meanwhile(dtype::int32, shape(large / 8));
  CHECK(r.execute(scalar(-1, large / 8 - 5)).outputs.at(0).data() == place);
  for (const std::size_t size : {large, std::size_t{1}, large / 32})
    CHECK(std::ranges::equal(r.execute(scalar(7, size)).outputs.at(0).as<int>(),
                             std::vector(size, 7)));
  r.plans.clear();
  REQUIRE(r.drains());
  for (int i = 1; const tensor& t : held)
    CHECK(std::ranges::count(t.as<int>(), i++) == std::ssize(t));
}

TEST_CASE("a bad call fails alone") {
  ranks r(2);
  std::array<int, 1> memory{};
  const auto on_gpu = [&memory](const tensor& in) {
    const tensor_view view(memory.data(), dtype::int32, shape(1), device::cuda(0));
    return number_in(in) == 1 ? tensor(view, nullptr) : in;
  };
  r.start(relay(1, on_gpu));
  call_result a;
  r.plans[1].execute(scalar(1), a.handler());
  CHECK(!a.failure);
  r.settle();
  CHECK(a.is(errc::invalid_argument, "the driver is rank 0"));
  CHECK(r.execute(tensor({nullptr, dtype::int32, shape(1)}, nullptr)).is(errc::invalid_argument));
  CHECK(r.execute(on_gpu(scalar(1))).is(errc::unsupported, "cuda_device"));
  CHECK(r.execute(1).is(errc::unsupported, "sending %1 to rank 0: on rank 1, the tensors are on"));
  CHECK(r.value_for(2) == 2);
}

TEST_CASE("cancelling an execution stops its coroutine, and skips its other tasks") {
  config settings;
  settings.timeout = 1h;
  ranks r(3, settings);
  std::vector<int> seen;
  const auto record = [&seen](const tensor& in) { return seen.push_back(number_in(in)), in; };
  asio::thread_pool pool(2);
  task_site where = GENERATE(0, 1);
  if (GENERATE(false, true)) where.executor = pool.get_executor();
  graph g;
  const node x = g.input();
  g.output({g.task(where, sleepy, x), g.task(where.rank, record, x)});
  g.set_in_flight(3);
  r.start(g);
  std::array<cancellable, 5> calls;
  for (int i = 0; cancellable & c : calls) r.plans[0].execute(scalar(i++ == 0 ? -1 : i), c.token());
  r.settle();
  for (const std::size_t i : {1U, 3U, 0U}) {
    calls[i].cancel();
    r.run_until([&] { return calls[i].failure.has_value(); });
    CHECK(calls[i].is(errc::cancelled, "execute: cancelled by rank 0"));
  }
  r.run_until([&] { return calls[4].failure.has_value(); });
  CHECK((calls[2].is(3) && calls[4].is(5)));
  CHECK(seen == std::vector{3, 5});
  calls[4].cancel();

  const call_result late = r.execute(-1, {.timeout = 2ms});
  CHECK(late.is(errc::timed_out, "after 2 ms, waiting for the outputs of rank"));
  CHECK(std::ranges::equal(late.failure->ranks(), std::array{where.rank}));
  CHECK(r.value_for(6) == 6);
}

TEST_CASE("an execution that has been cancelled or dropped reads its input no more") {
  enum route { sent, through_a_task, reduced };
  const route way = GENERATE(sent, through_a_task, reduced);
  const bool drops = GENERATE(false, true);
  for (int turns = 0; turns < 24; ++turns) {
    CAPTURE(way, drops, turns);
    ranks r(2);
    bool is_torn = false;
    const auto look = [&is_torn](const tensor& in) {
      is_torn = is_torn || std::ranges::count(in.as<int>(), 0) > 0;
      return in;
    };
    graph g;
    node value = g.input();
    if (way != sent) value = g.task(0, look, value);
    if (way == reduced) {
      const auto ones = [](const tensor& in) { return scalar(1, large / 16 * in.size()); };
      const std::vector<node> least =
          g.all_reduce({value, g.task(1, ones, g.task(0, add_one, value))}, {.op = reduce_op::min});
      g.output(least[0]);
      value = least[1];
    }
    g.output(g.task(1, look, value));
    r.compile_all({g, g}, {});
    const bool lags = turns % 2 == 0;
    if (!lags) r.plans[1].serve(asio::detached);
    std::vector<int> memory(large / 16, 1);
    cancellable c;
    pending<std::vector<tensor>> started;
    if (drops) started = r.plans[0].execute(tensor(memory, nullptr), eager);
    if (!drops) r.plans[0].execute(tensor(memory, nullptr), c.token());
    r.io.restart();
    for (int i = 0; i < turns / 2; ++i) r.io.poll_one();
    started = {};
    c.cancel();
    r.run_until([&] { return drops || c.failure; });
    std::ranges::fill(memory, 0);
    memory = std::vector<int>();
    r.plans[1].serve(asio::detached);
    CHECK(r.execute(scalar(1, large / 16)).is(1));
    CHECK_FALSE(is_torn);
  }
}

TEST_CASE("a task that is waiting for its executor is skipped once it is cancelled") {
  ranks r(2);
  held_back slow;
  int calls = 0;
  r.start(relay(slow.on(GENERATE(0, 1)), [&calls](const tensor& in) { return ++calls, in; }));
  cancellable c;
  r.plans[0].execute(scalar(1), c.token());
  r.settle();
  c.cancel();
  r.settle();
  CHECK((slow.release() == 1 && calls == 0));
}

TEST_CASE("a long run of steps gives the loop back") {
  ranks r(1);
  long held = 0;
  const auto alive = std::make_shared<int>();
  const auto make = [&](const tensor& in) {
    // Each collective that has begun and not ended shares the result.
    asio::post(r.io, [&] { held = alive.use_count(); });
    return tensor(in, alive);
  };
  graph g;
  const node x = g.task(0, make, g.input());
  for (int i = 0; i < 200; ++i) g.output(g.all_reduce({x}));
  r.start(g);
  const tensor input = scalar(3);
  CHECK(r.execute(input).is(3));
  CHECK((held > 1 && held < 50));
}

TEST_CASE("the driver's close waits for its executions, and ends serve everywhere") {
  ranks r(3);
  held_back slow;
  graph g = relay(slow.on(1), add_one);
  g.set_in_flight(1);
  r.start(g);
  std::array<call_result, 2> results;
  for (call_result& a : results) r.plans[0].execute(scalar(1), a.handler());
  std::array<std::optional<error>, 4> closed;
  r.plans[0].close(store_in(closed[0]));
  r.plans[0].close({.timeout = 0s}, store_in(closed[1]));
  CHECK(r.execute(1).is(errc::closed));
  r.run_until([&] { return closed[1].has_value(); });
  CHECK((closed[1] == errc::timed_out && !closed[0] && !r.served[1] && !r.served[2]));
  while (slow.release() > 0) r.settle();
  REQUIRE(r.drains());
  CHECK((results[0].is(2) && results[1].is(2)));
  CHECK((succeeded(closed[0]) && succeeded(r.served[1]) && succeeded(r.served[2])));

  r.plans[0].close(store_in(closed[2]));
  r.plans[1].close(store_in(closed[3]));
  r.plans[1].serve(store_in(r.served[1] = {}));
  REQUIRE(r.drains());
  CHECK((succeeded(closed[2]) && succeeded(closed[3]) && succeeded(r.served[1])));
  CHECK(r.execute(1).is(errc::closed, "rank 0 has closed the plan"));
}

TEST_CASE("however a plan ends, executions fail at once, and serve waits for its task") {
  enum way { close_plan, abort_plan, close_world, abort_world };
  const way how = GENERATE(close_plan, abort_plan, close_world, abort_world);
  const std::size_t who = GENERATE(0U, 1U, 2U);
  if (how == close_plan && who == 0) return;
  CAPTURE(how, who);
  ranks r(4);
  held_back slow;
  graph g;
  const node x = g.input();
  g.output(g.all_reduce({g.task(2, same, x), g.task(slow.on(1), same, x)}));
  g.set_in_flight(2);
  r.start(g);
  std::array<call_result, 3> results;
  for (call_result& a : results) r.plans[0].execute(scalar(1, large), a.handler());
  r.settle();
  std::optional<error> closed;
  if (how == close_plan) r.plans[who].close(store_in(closed));
  if (how == abort_plan) r.plans[who].abort();
  if (how == close_world) r.world[who].close(store_in(closed));
  if (how == abort_world) r.world[who].abort();
  r.run_until([&] { return results[2].failure && r.served[2] && r.served[3]; });
  r.settle();
  const bool aborts = how == abort_plan || how == abort_world;
  for (const call_result& a : results) CHECK(a.is(aborts ? errc::aborted : errc::closed));
  CHECK_FALSE(r.served[1]);
  slow.release();
  REQUIRE(r.drains());
  for (const std::size_t i : {1U, 2U, 3U})
    CHECK((aborts ? r.served[i] == errc::aborted : succeeded(r.served[i])));
  CHECK((aborts || succeeded(closed)));
  if (how == close_world || how == abort_world) return;
  r.start(relay(3, add_one));
  CHECK(r.value_for(1) == 2);
}

TEST_CASE("an idle plan leaves the loop no work, and ends when it is dropped") {
  ranks r(3);
  r.compile_all(std::vector(3, relay(1, add_one)), {});
  REQUIRE(r.drains());
  r.plans[2] = {};  // It has no part.
  for (int round = 0; round < 2; ++round) {
    call_result a;
    r.plans[0].execute(scalar(round), a.handler());
    r.settle();
    CHECK(!a.failure);
    asio::cancellation_signal stop;
    r.plans[1].serve(asio::bind_cancellation_slot(stop.slot(), store_in(r.served[1] = {})));
    r.settle();
    CHECK(a.is(round + 1));
    stop.emit(asio::cancellation_type::terminal);
    REQUIRE(r.drains());
    CHECK(r.served[1] == errc::cancelled);
  }
  if (GENERATE(false, true)) {
    r.plans[1] = {};
    CHECK(r.execute(1).is(errc::closed, "rank 1 has dropped the plan"));
    return;
  }
  call_result last;
  r.plans[1].serve(store_in(r.served[1] = {}));
  r.plans[0].execute(scalar(5), last.handler());
  r.plans.clear();
  REQUIRE(r.drains());
  CHECK((last.is(6) && succeeded(r.served[1])));
}

TEST_CASE("a driver that closes its communicator ends an idle plan") {
  ranks r(3);
  r.start(relay(1, add_one));
  CHECK(r.value_for(1) == 2);
  r.settle();
  r.world[0].close(asio::detached);
  REQUIRE(r.drains());
  CHECK((succeeded(r.served[1]) && succeeded(r.served[2])));
}

TEST_CASE("a task whose executor is destroyed ends the plan") {
  ranks r(2);
  auto slow = std::make_unique<held_back>();
  const int stage = GENERATE(0, 1, 2);
  r.start(stage == 0 ? relay(slow->on(1), same) : relay(slow->on(1), sleepy));
  std::array<call_result, 2> results;
  for (call_result& a : results) r.plans[0].execute(scalar(-1), a.handler());
  r.settle();
  if (stage == 2) slow->release();
  slow.reset();
  REQUIRE(r.drains());
  for (const call_result& a : results)
    CHECK(a.is(errc::aborted, "the executor of task (%1) on rank 1 has been destroyed"));
}

TEST_CASE("destroying the io_context cancels a coroutine on another") {
  held_back slow;
  {
    ranks r(1);
    r.start(relay(slow.on(0), sleepy));
    r.plans[0].execute(scalar(-1), asio::detached);
    r.settle();
    slow.release();
  }
  slow.context.run_for(10s);
  CHECK(slow.context.stopped());
}

TEST_CASE("a coroutine's converted arguments last as long as it does") {
  ranks r(1);
  const auto of_view = [](const const_tensor_view& in) -> asio::awaitable<tensor> {
    co_await sleepy(scalar(0));
    co_return scalar(in.as<int>()[0] + 1);
  };
  const auto of_span = [](const std::span<const tensor>& in) -> asio::awaitable<tensor> {
    co_await sleepy(scalar(0));
    co_return in[1];
  };
  graph g;
  const node x = g.input();
  g.output(g.task(0, of_span, {x, g.task(0, of_view, x)}));
  r.start(g);
  CHECK(r.value_for(1) == 2);
}

TEST_CASE("an io_context may be destroyed at any point, with its handlers uncalled") {
  for (int turns = 0; turns < 120; turns += 3) {
    asio::thread_pool pool(1);
    const auto alive = std::make_shared<int>();
    plan outlives;
    {
      ranks r(2);
      graph g;
      const node x = g.input();
      const auto holding = [alive](const tensor& in) { return in; };
      const node computed = g.task({1, pool.get_executor()}, holding, x);
      const std::vector<node> sums = g.all_reduce({g.task(0, same, x), computed});
      g.output({g.task(0, sleepy, sums[0]), sums[1]});
      r.start(g);
      for (int i = 0; i < 12; ++i)
        r.plans[0].execute(scalar(-1, 20000),
                           [alive, p = r.plans[0]](const error&, const auto&) {});
      r.plans[1].serve([alive, p = r.plans[1]](const error&) {});
      if (turns % 2 == 0) outlives = r.plans[0];
      for (int i = 0; i < turns; ++i) r.io.poll_one();
    }
    pool.join();
    outlives.abort();
    outlives = {};
    CHECK(alive.use_count() == 1);
  }
}

TEST_CASE("any thread may execute") {
  ranks r(2);
  r.start(relay(1, add_one));
  std::atomic<int> right = 0;
  {
    const auto work = asio::make_work_guard(r.io);
    const auto use = [&](int first) {
      for (int i = first; i < first + 200; ++i) {
        const pending<std::vector<tensor>> dropped = r.plans[0].execute(scalar(i, 20000), eager);
        right += number_in(r.plans[0].execute(scalar(i), asio::use_future).get()[0]) == i + 1;
      }
    };
    r.io.restart();
    const std::array loops{std::jthread([&] { r.io.run(); }), std::jthread([&] { r.io.run(); })};
    {
      const std::array users{std::jthread(use, 0), std::jthread(use, 1000)};
    }
    r.plans[0].close(asio::use_future).get();
    r.io.stop();
  }
  CHECK(right == 400);
}

TEST_CASE("the owner of a tensor that a failure leaves unused may call convene") {
  const std::size_t elements = GENERATE(0U, 1U);
  graph g;
  const node input = g.input();
  const node broken =
      g.task(0, [](const tensor& /*in*/) -> tensor { throw std::runtime_error("no"); }, input);
  g.output(g.task(0, [](const tensor& a, const tensor& /*b*/) { return a; }, broken, input));
  ranks r(1);
  r.start(g);
  int value = 0;
  bool freed = false;
  std::shared_ptr<void> owner(&value, [&](void* /*memory*/) {
    r.world[0].pending_operations();  // It would wait for ever under the plan's lock.
    freed = true;
  });
  const tensor_view view(elements > 0 ? &value : nullptr, dtype::int32, shape(elements));
  call_result a;
  r.plans[0].execute(tensor(view, std::move(owner)), a.handler());
  r.run_until([&] { return a.failure && freed; });
  CHECK(has(a.failure->message(), "no"));
}

}  // namespace
}  // namespace convene::test
