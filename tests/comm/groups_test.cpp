// Lanes and groups as C++ objects: their handles, their tokens, and their destruction.

#include <thread>

#include <asio/experimental/awaitable_operators.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "support/loop.hpp"
#include "support/pairs.hpp"

namespace convene::test {
namespace {

template <class Call>
error thrown_by(Call call) {
  try {
    static_cast<void>(call());
  } catch (const exception& e) {
    return e.error();
  }
  return {};
}

TEST_CASE_METHOD(two_ranks, "an id cannot be opened while it is held") {
  communicator lane = world[0].lane(7);
  communicator copy = lane;
  lane = {};
  const error held = thrown_by([&] { return world[0].lane(7); });
  CHECK(held == errc::invalid_argument);
  CHECK(held.message().starts_with("lane: rank 0 still holds lane 7"));
  copy = {};

  // The rejected call did not count as an opening.
  std::optional<error> outcome;
  world[0].lane(7).barrier(store_in(outcome));
  static_cast<void>(world[1].lane(7));
  world[1].lane(7).barrier(asio::detached);
  run();
  CHECK(succeeded(outcome));
}

TEST_CASE_METHOD(two_ranks, "lanes nest 32 deep") {
  for (int depth = 0; depth < 32; ++depth) world = {world[0].lane(0), world[1].lane(0)};
  CHECK(thrown_by([&] { return world[0].lane(0); }) == errc::limit_exceeded);
  auto first = world[0].shrink(asio::use_future);
  auto second = world[1].shrink(asio::use_future);
  run();
  std::optional<error> outcome;
  first.get().lane(0).barrier(store_in(outcome));
  second.get().lane(0).barrier(asio::detached);
  run();
  CHECK(succeeded(outcome));
}

TEST_CASE_METHOD(two_ranks, "a shrink ends the others' watches, until they have called it too") {
  auto watch = world[1].failed(asio::use_future);
  auto first = world[0].shrink(asio::use_future);
  REQUIRE(run_until(io, [&] { return watch.wait_for(0s) == std::future_status::ready; }));
  const error cause = watch.get();
  CHECK((cause == errc::aborted && cause.message() == "rank 0 has called shrink"));

  auto second = world[1].shrink(asio::use_future);
  auto later = world[1].failed({.timeout = 10ms}, asio::as_tuple(asio::use_future));
  run();
  CHECK(first.get().id() == second.get().id());
  CHECK(std::get<0>(later.get()) == errc::timed_out);
}

TEST_CASE_METHOD(two_ranks, "a second shrink cannot go on beside the group of the first") {
  world[0].shrink([](const error&, const communicator&) {});
  auto kept = world[1].shrink(asio::use_future);
  run();
  communicator successor = kept.get();
  const bool goes_on = GENERATE(true, false);
  if (!goes_on) successor = {};
  world[1] = {};
  auto again = world[0].shrink(asio::as_tuple(asio::use_future));
  run();
  const auto [e, alone] = again.get();
  CHECK((goes_on ? e == errc::no_quorum : alone.size() == 1));
}

TEST_CASE("an empty handle has no lanes or groups") {
  const communicator none;
  CHECK(thrown_by([&] { return none.lane(0); }) == errc::invalid_argument);
  CHECK(thrown_by([&] { return none.split(0, 0); }) == errc::invalid_argument);
  CHECK(thrown_by([&] { return none.shrink(); }) == errc::invalid_argument);
  CHECK(thrown_by([&] { return none.failed(); }) == errc::invalid_argument);
  CHECK_NOTHROW(none.abort());
}

TEST_CASE_METHOD(two_ranks, "after close, every call is closed") {
  world[0].close(asio::detached);
  auto split = world[0].split(0, 0, asio::as_tuple(asio::use_future));
  auto shrink = world[0].shrink(asio::as_tuple(asio::use_future));
  auto failed = world[0].failed(asio::as_tuple(asio::use_future));
  auto lane = world[0].lane(1).barrier(asio::as_tuple(asio::use_future));
  world[0].abort();
  run();
  CHECK(std::get<0>(split.get()) == errc::closed);
  CHECK(std::get<0>(shrink.get()) == errc::closed);
  CHECK(std::get<0>(failed.get()) == errc::closed);
  CHECK(std::get<0>(lane.get()) == errc::closed);
}

TEST_CASE_METHOD(two_ranks, "a pending operation is no handle, whatever its token") {
  auto watch = asio::co_spawn(io, world[0].lane(1).failed(asio::as_tuple(asio::use_awaitable)),
                              asio::use_future);
  std::optional<error> outcome;
  world[1].lane(1).barrier(store_in(outcome));
  run();
  CHECK(std::get<0>(watch.get()) == errc::closed);
  CHECK(outcome == errc::closed);
}

TEST_CASE("an abort goes out in its call, however many lanes were opened before it") {
  asio::io_context io;
  const auto world = make_pair_of_ranks(io, every_link());
  std::optional<error> cause;
  std::vector<communicator> lanes;
  while (lanes.size() < 103) lanes.push_back(world[0].lane(lanes.size()));
  world[0].abort();
  world[0].abort();  // Again does no harm.
  // With nothing left to write, rank 0 gives the loop no work.
  CHECK(io.run() == 0);
  world[1].failed([&](const error&, const error& e) { cause = e; });
  io.restart();
  io.run();
  CHECK(cause == errc::aborted);
}

TEST_CASE("work races failed") {
  using namespace asio::experimental::awaitable_operators;
  asio::io_context io;
  const auto world = make_pair_of_ranks(io, every_link());
  const bool breaks = GENERATE(false, true);
  const auto race = [&]() -> asio::awaitable<error> {
    asio::steady_timer work(io, breaks ? 1h : 1ms);
    const auto winner =
        co_await (work.async_wait(asio::use_awaitable) || world[0].failed(asio::use_awaitable));
    co_return winner.index() == 1 ? std::get<1>(winner) : error();
  };
  auto cause = asio::co_spawn(io, race, asio::use_future);
  if (breaks) asio::post(io, [&] { world[1].abort(); });
  io.run();
  CHECK(cause.get().message() == (breaks ? "aborted by rank 1" : ""));
}

TEST_CASE("failed completes during an endless run of another group's collectives") {
  asio::io_context io;
  const auto world = make_pair_of_ranks(io, every_link());
  auto part = world[0].split(0, 0, asio::use_future);
  world[1].split(1, 0, asio::detached);
  io.run();
  io.restart();
  const auto stream = [&](communicator alone) -> asio::awaitable<void> {
    const pending<error> watch = world[0].failed(eager);
    world[1].abort();
    while (!watch.ready()) co_await alone.barrier();
  };
  auto done = asio::co_spawn(io, stream(part.get()), asio::use_future);
  io.run();
  CHECK_NOTHROW(done.get());
}

TEST_CASE("a cancellation needs nothing from the peer, and no timer") {
  asio::io_context io;
  const auto world = make_pair_of_ranks(io, every_link(), with_every_algorithm());
  std::vector<int> data(1 << 20);
  std::array<asio::cancellation_signal, 5> signals;
  int cancelled = 0;
  const auto token = [&](std::size_t i) {
    return asio::bind_cancellation_slot(signals.at(i).slot(), [&](const error& e, const auto&...) {
      cancelled += e == errc::cancelled ? 1 : 0;
    });
  };
  world[0].all_reduce(data, data, token(0));
  world[0].send(data, 1, token(1));
  world[0].split(0, 0, token(2));
  world[0].shrink(token(3));
  world[0].failed(token(4));
  io.run_for(1ms);
  for (asio::cancellation_signal& signal : signals) signal.emit(asio::cancellation_type::terminal);
  for (int turns = 0; turns < 20 && cancelled < 5; ++turns) io.poll_one();
  CHECK(cancelled == 5);
}

/// Keeps lanes, groups and every kind of wait in flight. `held` shows when it has been destroyed.
asio::awaitable<void> keep_busy(communicator world, std::shared_ptr<int> held) {
  world.failed([held](const error&, const error&) {});
  for (std::uint64_t round = 0; round < 4; ++round) {
    std::vector<int> data(100000);
    const communicator lane = world.lane(round);
    const pending<> reduction = lane.all_reduce(data, data, eager);
    const pending<communicator> unclaimed = world.split(0, 0, eager);
    lane.lane(0).shrink([held](const error&, const communicator&) {});
    const communicator part = co_await world.split(0, -world.rank());
    part.close([held](const error&) {});
    co_await reduction.wait();
    world = co_await world.shrink();
  }
}

TEST_CASE("the io_context may be destroyed at any point of forming groups") {
  const auto descriptors = entries_in("/proc/self/fd");
  const linked how = every_link();
  const config settings = with_every_algorithm();
  const auto token = std::make_shared<int>();
  bool finished = false;
  for (int turns = 0; !finished; turns += 1 + turns / 8) {
    {
      asio::io_context io;
      for (const communicator& rank : make_pair_of_ranks(io, how, settings))
        asio::co_spawn(io, keep_busy(rank, token), asio::detached);
      for (int i = 0; i < turns; ++i) io.run_one();
      finished = io.stopped();
    }
    REQUIRE(token.use_count() == 1);
  }
  CHECK(entries_in("/proc/self/fd") == descriptors);
}

TEST_CASE("any thread may open, abort and drop lanes while others drive them") {
  asio::io_context io;
  const auto world = make_pair_of_ranks(io, every_link(), with_every_algorithm());
  auto work = asio::make_work_guard(io);
  const std::jthread first([&] { io.run(); });
  const std::jthread second([&] { io.run(); });
  std::atomic<int> wrong = 0;
  const auto client = [&](const communicator& rank, std::uint64_t id) {
    for (int round = 0; round < 120; ++round) {
      std::vector data(round % 5 == 0 ? 30000 : 4, round);
      const communicator lane = rank.lane(id);
      const pending<> reduction = lane.all_reduce(data, data, eager);
      if (rank.rank() == 0 && round % 3 == 1) lane.abort();
      if (rank.rank() == 1 && round % 3 == 2) continue;
      const auto [e] = reduction.wait(asio::as_tuple(asio::use_future)).get();
      const bool excused =
          round % 3 != 0 && e == (round % 3 == 1 ? errc::aborted : errc::cancelled);
      wrong += excused || (!e && data == std::vector(data.size(), 2 * round)) ? 0 : 1;
    }
  };
  {
    std::vector<std::jthread> clients;
    while (clients.size() < 4)
      clients.emplace_back(client, world[clients.size() % 2], clients.size() / 2);
  }
  work.reset();
  CHECK(wrong == 0);
}

TEST_CASE("a communicator tells its id, its members and its transports") {
  asio::io_context io;
  const linked how = every_link();
  const auto world = make_pair_of_ranks(io, how);
  const std::array names{"local", "shm", "tcp", "tcp"};
  CHECK(world[0].transport(1) == names.at(static_cast<std::size_t>(how)));
  CHECK(world[1].transport(1) == "local");
  CHECK(world[0].id() == world[1].id());
  CHECK(world[0].id() != make_pair_of_ranks(io, how)[0].id());

  world[0].split(0, 0, asio::detached);
  auto second = world[1].split(1, 0, asio::use_future);
  io.run();
  const communicator alone = second.get();
  CHECK((alone.members() == std::vector{1} && alone.rank_of(1) == 0));
  for (const int stranger : {-1, 0, 2}) CHECK_THROWS_AS(alone.rank_of(stranger), exception);
  for (const int nobody : {-1, 1}) CHECK_THROWS_AS(alone.transport(nobody), exception);

  const communicator none;
  CHECK((none.id() == 0 && none.members().empty()));
  CHECK_THROWS_AS(none.rank_of(0), exception);
  CHECK_THROWS_AS(none.transport(0), exception);
}

}  // namespace
}  // namespace convene::test
