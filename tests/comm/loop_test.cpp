// How a communicator lives on its executor: contract rules 1, 2 and 10.

#include "support/loop.hpp"

#include <csignal>
#include <latch>
#include <thread>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <convene/convene.hpp>

#include "support/filling.hpp"
#include "support/pairs.hpp"

namespace convene::test {
namespace {

TEST_CASE("waiting operations take no thread, and soon no turn of the loop") {
  asio::io_context io;
  const auto world = make_pair_of_ranks(io, every_link(), with_every_algorithm());
  const auto threads = entries_in("/proc/self/task");
  std::vector<pending<>> waiting;
  while (waiting.size() < 200) waiting.push_back(world[0].barrier(eager));
  // The status queries go out at 50 ms. Then nothing is due for minutes.
  io.run_for(100ms);
  int busy_spells = 0;
  while (io.run_for(20ms) > 0) REQUIRE(++busy_spells < 100);
  CHECK_FALSE(io.stopped());
  CHECK(entries_in("/proc/self/task") == threads);

  while (waiting.size() < 400) waiting.push_back(world[1].barrier(eager));
  auto all = wait_all(waiting, asio::use_future);
  io.run();
  CHECK_NOTHROW(all.get());
}

/// No time slice is long enough to write this much, however fast the machine.
TEST_CASE("a large operation yields to the loop after every few megabytes") {
  constexpr std::size_t piece = std::size_t{24} << 20;
  constexpr std::size_t stride = std::size_t{256} << 10;
  asio::io_context io;
  const auto world = make_pair_of_ranks(io, linked::by_shm, with_every_algorithm());
  const std::vector<std::uint8_t> ones(2 * piece, 1);
  std::array outs{std::vector<std::uint8_t>(2 * piece), std::vector<std::uint8_t>(2 * piece)};

  const int which = GENERATE(0, 1, 2, 3, 4, 5);
  std::vector<pending<>> started;
  for (const communicator& rank : world) {
    const std::span out(outs.at(started.size()));
    const auto in = std::span(ones).first(piece);
    const std::array calls{rank.all_reduce(ones, out),
                           rank.all_gather(in, out),
                           rank.all_to_all(ones, out),
                           rank.gather(in, out, 0),
                           rank.scatter(ones, out.first(piece), 0),
                           rank.reduce(ones, out, 0)};
    started.push_back(calls.at(static_cast<std::size_t>(which))(eager));
  }
  std::size_t written = 0;
  std::size_t most = 0;
  do {
    std::size_t now = 0;
    for (std::size_t i = 0; i < 2 * piece; i += stride) now += outs[0][i] != 0 ? stride : 0;
    most = std::max(most, now - std::exchange(written, now));
  } while (io.run_one() > 0);
  CAPTURE(which);
  CHECK(written >= piece);
  CHECK(most <= piece / 2);
}

TEST_CASE_METHOD(two_ranks,
                 "a handler is never called inside the initiating call, nor recursively") {
  const communicator alone = local_world(io.get_executor(), 1)[0];
  int remaining = 100000;
  bool initiating = false;
  int violations = 0;
  std::function<void(error)> again = [&](const error& e) {
    violations += initiating || e ? 1 : 0;
    if (--remaining == 0) return;
    initiating = true;
    alone.barrier(std::ref(again));
    initiating = false;
  };
  again({});
  run();
  CHECK(remaining == 0);
  CHECK(violations == 0);
}

TEST_CASE_METHOD(two_ranks, "a chain of operations that end at once starves no other") {
  std::optional<error> outcome;
  world[0].recv({}, 1, store_in(outcome));
  world[1].send({}, 0, asio::detached);
  int remaining = 100000;
  std::function<void(error)> again = [&](const error&) {
    if (!outcome && --remaining > 0) world[0].send({}, -1, std::ref(again));
  };
  again({});
  run();
  CHECK(remaining > 0);
}

TEST_CASE_METHOD(two_ranks, "a handler runs on its own executor, which is kept waiting for it") {
  asio::io_context other;
  std::thread::id seen;
  world[0].barrier(
      asio::bind_executor(other, [&](const error&) { seen = std::this_thread::get_id(); }));
  std::jthread thread([&] { other.run(); });
  const std::thread::id expected = thread.get_id();
  world[1].barrier(asio::detached);
  run();
  thread.join();
  CHECK(seen == expected);
}

TEST_CASE("a handler that blocks holds up no other, given a second thread") {
  asio::thread_pool pool(2);
  const auto world = local_world(pool.get_executor(), 2);
  std::latch second_done(1);
  world[0].barrier([&](const error&) { second_done.wait(); });
  world[0].barrier([&](const error&) { second_done.count_down(); });
  world[1].barrier(asio::detached);
  world[1].barrier(asio::detached);
  pool.join();
  CHECK(second_done.try_wait());
}

TEST_CASE_METHOD(two_ranks, "an exception from a handler leaves the other operations going") {
  std::optional<error> outcome;
  world[0].barrier([](const error&) { throw std::range_error("from a handler"); });
  world[0].barrier(store_in(outcome));
  world[1].barrier(asio::detached);
  world[1].barrier(asio::detached);
  CHECK_THROWS_AS(io.run(), std::range_error);
  io.run();
  CHECK(succeeded(outcome));
}

TEST_CASE(
    "on another thread's executor, operations progress while the caller does not run its loop") {
  asio::io_context io;
  const auto world = make_pair_of_ranks(io, every_link(), with_every_algorithm());
  auto work = asio::make_work_guard(io);
  const std::jthread progress([&] { io.run(); });
  for (int round = 0; round < 30; ++round) {
    std::vector<int> a(100000, 1);
    std::vector<int> b(a.size(), 2);
    const pending<> first = world[0].all_reduce(a, a, eager);
    const pending<> second = world[1].all_reduce(b, b, eager);
    // Or they are dropped in mid-transfer, and their buffers freed at once.
    if (round % 2 == 0) continue;
    while (!first.ready() || !second.ready()) std::this_thread::yield();
    CHECK((holds_only(a, 3) && b == a));
  }
  work.reset();
}

TEST_CASE("operations outlive their handles, and then the rank leaves") {
  asio::io_context io;
  auto world = make_pair_of_ranks(io, every_link());
  std::array<std::optional<error>, 3> outcomes;
  std::exchange(world[0], {}).barrier(store_in(outcomes[0]));
  world[1].barrier(store_in(outcomes[1]));
  world[1].barrier(store_in(outcomes[2]));
  io.run();
  CHECK(succeeded(outcomes[0]));
  CHECK(succeeded(outcomes[1]));
  CHECK(outcomes[2] == errc::closed);
}

TEST_CASE_METHOD(two_ranks, "a rank whose sends have completed can close while its peer is idle") {
  const std::vector<char> data(64 << 10);
  for (int i = 0; i < 4; ++i) world[0].send(data, 1, asio::detached);
  std::optional<error> outcome;
  world[0].close({.timeout = 10s}, store_in(outcome));
  run();
  CHECK(succeeded(outcome));
}

TEST_CASE("control frames that a peer does not read keep the loop only for liveness") {
  config settings;
  settings.liveness = 30ms;
  asio::io_context io;
  const auto world = make_pair_of_ranks(io, linked::by_shm, settings);
  for (int i = 0; i < 1000; ++i) world[0].send({}, 1, {.timeout = 1ms}, asio::detached);
  io.run();
  // They are delivered at its next use.
  std::array<int, 2> results{};
  for (int i = 0; i < 1000; ++i)
    world[1].recv({}, 0, [&](const error& e) { ++results.at(e ? 1 : 0); });
  world[0].close(asio::detached);
  io.restart();
  io.run();
  CHECK(results[0] + results[1] == 1000);
  CHECK(results[0] > 0);
  CHECK(results[1] > 0);
}

TEST_CASE("destroying the io_context destroys the handlers uncalled") {
  const auto descriptors = entries_in("/proc/self/fd");
  const auto token = std::make_shared<int>();
  int called = 0;
  std::vector<communicator> world;
  {
    asio::io_context io;
    world = make_pair_of_ranks(io, every_link(), with_every_algorithm());
    const auto coroutine = [](communicator rank,
                              std::shared_ptr<int> /*held*/) -> asio::awaitable<void> {
      std::vector<int> data(4 << 20);
      const pending<> first = rank.all_reduce(data, data, eager);
      co_await rank.recv({}, 0);
    };
    for (const communicator& rank : world) {
      asio::co_spawn(io, coroutine(rank, token), [&](const std::exception_ptr&) { ++called; });
      rank.recv({}, 1, eager).wait([&called, token](const error&) { ++called; });
    }
    for (int turns = 0; turns < 10; ++turns) io.run_one();
  }
  CHECK(token.use_count() == 1);
  CHECK(entries_in("/proc/self/fd") == descriptors);
  world[0].barrier([&called, token](const error&) { ++called; });
  CHECK(token.use_count() == 1);
  CHECK(called == 0);
}

TEST_CASE("the io_context may be destroyed at any point of connecting") {
  const auto descriptors = entries_in("/proc/self/fd");
  bool connected = false;
  for (int turns = 0; !connected; turns += 3) {
    asio::io_context io;
    const auto reservation = reserve_port(io);
    int done = 0;
    for (int rank = 0; rank < 3; ++rank) {
      connect(io.get_executor(), settings_for(rank, 3, reservation),
              [&](const error& e, const communicator&) { done += e ? 0 : 1; });
    }
    for (int i = 0; i < turns; ++i) io.run_one();
    connected = done == 3;
    REQUIRE((connected || !io.stopped()));
  }
  CHECK(entries_in("/proc/self/fd") == descriptors);
}

TEST_CASE("a cancelled connect notifies the ranks that it has reached") {
  asio::io_context io;
  const auto reservation = reserve_port(io);
  const int quitter = GENERATE(0, 1);
  int admitted = 0;
  const auto watched = [&](int rank) {
    config settings = settings_for(rank, 3, reservation);
    settings.log = log_level::info;
    settings.log_sink = [&](log_level, int, std::string_view text) {
      admitted += text == "rank 0 has answered" ? 1 : 0;
    };
    return settings;
  };
  asio::cancellation_signal signal;
  auto first =
      connect(io.get_executor(), watched(quitter),
              asio::bind_cancellation_slot(signal.slot(), asio::as_tuple(asio::use_future)));
  auto second = connect(io.get_executor(), watched(1 - quitter), asio::as_tuple(asio::use_future));
  while (admitted < 2) REQUIRE(io.run_one() == 1);
  signal.emit(asio::cancellation_type::terminal);
  io.run();
  const std::string message = "connect: cancelled by rank " + std::to_string(quitter);
  CHECK(std::get<0>(first.get()).message() == message);
  CHECK(std::get<0>(second.get()).message() == message);
}

TEST_CASE("a process can be in many groups, which may even connect at one port at once") {
  struct sigaction before{};
  sigaction(SIGPIPE, nullptr, &before);
  asio::io_context io;
  const auto reservation = reserve_port(io);
  int right = 0;
  const auto member = [&](int group, int rank) -> asio::awaitable<void> {
    config settings = settings_for(rank, 2, reservation);
    settings.name = "group " + std::to_string(group);
    // The later groups outlive the store that the first one hosts.
    asio::steady_timer timer(io, rank * group * 10ms);
    co_await timer.async_wait();
    const communicator world = co_await connect(io.get_executor(), settings);
    std::array value{group};
    co_await world.all_reduce(value, value);
    right += value[0] == 2 * group ? 1 : 0;
  };
  for (int i = 0; i < 8; ++i) asio::co_spawn(io, member(i / 2, i % 2), asio::detached);
  io.run();
  CHECK(right == 8);
  struct sigaction after{};
  sigaction(SIGPIPE, nullptr, &after);
  CHECK(after.sa_handler == before.sa_handler);
}

}  // namespace
}  // namespace convene::test
