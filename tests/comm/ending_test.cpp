// Closing and aborting: with very much to end, and with a peer that does not read.

#include <thread>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <convene/convene.hpp>

#include "support/loop.hpp"
#include "support/pairs.hpp"

namespace convene::test {
namespace {

/// More than one slice of a sweep can end.
constexpr std::uint64_t many = 3000;

std::vector<communicator> many_lanes_of(const communicator& parent) {
  std::vector<communicator> lanes;
  while (lanes.size() < many) lanes.push_back(parent.lane(lanes.size()));
  return lanes;
}

TEST_CASE("an abort reaches every lane, and no lane succeeds at what it starts afterwards") {
  asio::io_context io;
  const auto world = make_pair_of_ranks(io, every_link());
  const std::array lanes{many_lanes_of(world[0]), many_lanes_of(world[1])};
  std::uint64_t aborted = 0;
  const auto count = [&](const error& e) { aborted += e == errc::aborted ? 1U : 0U; };
  for (const auto& own : lanes) {
    for (const communicator& lane : own) lane.recv({}, 1 - lane.rank(), {.tag = 1}, count);
  }
  world[0].abort();
  lanes[0].back().send({}, 1, count);
  lanes[0].back().lane(0).send({}, 1, count);
  io.run();
  CHECK(aborted == 2 * many + 2);
}

TEST_CASE("a close reaches every lane, and no lane starts anything afterwards") {
  asio::io_context io;
  const auto world = make_pair_of_ranks(io, every_link());
  const std::array lanes{many_lanes_of(world[0]), many_lanes_of(world[1])};
  std::uint64_t closed = 0;
  const auto count = [&](const error& e) { closed += e == errc::closed ? 1U : 0U; };
  for (const communicator& lane : lanes[1]) lane.barrier(count);
  std::optional<error> outcome;
  world[0].close(store_in(outcome));
  lanes[0].back().send({}, 1, count);
  lanes[0].back().lane(0).send({}, 1, count);
  io.run();
  CHECK(succeeded(outcome));
  CHECK(closed == many + 2);
}

TEST_CASE("a reader that leaves ends every write that waits for its link") {
  auto ranks = std::make_unique<ranks_apart>(with_either_link());
  std::vector<channel> channels;
  std::uint64_t ended = 0;
  std::uint64_t closed = 0;
  const bundle value = bundle().add("x", tensor(dtype::uint8, shape(1000)));
  while (channels.size() < many) {
    channels.emplace_back(ranks->world[0], channels.size(), 0, std::vector{1})
        .write(value, [&](const error& e) { ++ended, closed += e == errc::closed ? 1U : 0U; });
  }
  ranks->loops[0].run_for(20ms);
  std::destroy_at(&ranks->loops[1]);
  std::construct_at(&ranks->loops[1]);
  REQUIRE(run_until(ranks->loops[0], [&] { return ended == many; }));
  CHECK(closed > 0);
}

/// Rank 1 never runs its loop.
struct stalled_peer {
  static config settings() {
    config chosen = with_either_link();
    chosen.liveness = 30ms;
    return chosen;
  }

  template <class Operation>
  error await(Operation operation) {
    std::optional<error> outcome;
    std::move(operation)(store_in(outcome));
    REQUIRE(run_until(ranks.loops[0], [&] { return outcome.has_value(); }));
    return outcome.value_or(error());
  }

  /// Rank 1 starts to read only well after `liveness`.
  template <class Start>
  void close_before_the_peer_reads(Start start_reading) {
    own.close(asio::detached);
    ranks.loops[0].restart();
    ranks.loops[0].run_for(200ms);
    start_reading();
    const std::jthread closing([this] { ranks.loops[0].run(); });
    ranks.loops[1].run();
  }

  ranks_apart ranks{settings()};
  const communicator& own = ranks.world[0];
  std::vector<float> data = std::vector<float>(4000);
};

TEST_CASE_METHOD(stalled_peer, "a close waits for control frames only for liveness") {
  for (int i = 0; i < 150; ++i) REQUIRE(await(own.all_reduce(data, data, {.timeout = 200us})));
  CHECK_FALSE(await(own.close({.timeout = 1h})));
}

TEST_CASE_METHOD(stalled_peer, "a close delivers what a send has succeeded with") {
  int sent = 0;
  while (!await(own.send(data, 1, {.timeout = 20ms}))) ++sent;
  int received = 0;
  close_before_the_peer_reads([&] {
    for (int i = 0; i < sent; ++i)
      ranks.world[1].recv(data, 0, [&](const error& e) { received += e ? 0 : 1; });
  });
  CHECK(received == sent);
}

TEST_CASE_METHOD(stalled_peer, "a close delivers a write that timed out too late to be cancelled") {
  const channel writer(own, 0, 0, {1}, {.capacity = 100});
  const channel reader(ranks.world[1], 0, 0, {1}, {.capacity = 100});
  const bundle value = bundle().add("x", tensor(dtype::uint8, shape(29000)));
  for (int i = 0; i < 100; ++i) REQUIRE_FALSE(await(writer.write(value, {.timeout = 1ms})));
  int read = 0;
  close_before_the_peer_reads([&] {
    for (int i = 0; i < 100; ++i)
      reader.read([&](const error& e, const bundle&) { read += e ? 0 : 1; });
  });
  CHECK(read == 100);
}

}  // namespace
}  // namespace convene::test
