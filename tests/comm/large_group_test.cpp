// What keeps the cost of lanes and of a late rank small in a large group.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <convene/convene.hpp>

#include "support/loop.hpp"

namespace convene::test {
namespace {

struct large_group {
  static constexpr int size = 48;

  std::uint64_t total(std::uint64_t counters::* field) const {
    std::uint64_t sum = 0;
    for (const communicator& rank : world) sum += rank.counters().*field;
    return sum;
  }

  asio::io_context io;
  const std::vector<communicator> world = local_world(io.get_executor(), size);
};

asio::awaitable<void> serve(communicator world, int requests) {
  for (int request = 0; request < requests; ++request) {
    std::array value{request};
    const communicator lane = world.lane(static_cast<std::uint64_t>(request % 3));
    co_await lane.all_reduce(value, value);
    if (value[0] != request * world.size()) throw std::logic_error("a sum is wrong");
  }
}

TEST_CASE_METHOD(large_group, "a request's lane costs few more messages than its operations") {
  const auto start = std::chrono::steady_clock::now();
  constexpr int requests = 100;
  std::vector<std::future<void>> served;
  served.reserve(size);
  for (const communicator& rank : world)
    served.push_back(asio::co_spawn(io, serve(rank, requests), asio::use_future));
  io.run();
  for (auto& outcome : served) CHECK_NOTHROW(outcome.get());
  // Notices go with the operations' messages. They also go to all ranks when a frame is full, which
  // takes 32 lanes, when they are due, and at the end.
  const auto times_due = (std::chrono::steady_clock::now() - start) / (size * 2ms);
  const auto to_all = static_cast<std::uint64_t>(2 * requests / 32 + times_due + 2);
  CHECK(total(&counters::control_messages_sent) <=
        2 * total(&counters::messages_sent) + to_all * size * size);
}

TEST_CASE_METHOD(large_group, "ranks hear of a dropped lane from one that sends them nothing") {
  // A server's engine is never idle, so only the time releases what it has held back.
  const pending<error> watch = GENERATE(false, true) ? world[0].failed(eager) : pending<error>();
  std::optional<error> outcome;
  world[20].lane(5).recv({}, 0, {.timeout = 20s}, store_in(outcome));
  static_cast<void>(world[0].lane(5));
  REQUIRE(run_until(io, [&] { return outcome.has_value(); }));
  CHECK(outcome == errc::closed);
}

TEST_CASE_METHOD(large_group, "a timeout in a large group names only the late ranks") {
  std::vector<error> outcomes;
  for (const communicator& rank : world) {
    if (rank.rank() == 0 || rank.rank() == 31) continue;
    rank.barrier({.timeout = 2s}, [&](const error& e) { outcomes.push_back(e); });
  }
  io.run();
  REQUIRE(outcomes.size() == size - 2);
  for (const error& e : outcomes) {
    INFO(e.message());
    CHECK((e == errc::timed_out && std::ranges::equal(e.ranks(), std::array{0, 31})));
  }
}

TEST_CASE("a short timeout names only the late rank too") {
  // A machine that stalls for the whole timeout leaves no time to ask, so it gets several tries.
  std::vector<int> named;
  for (int tries = 0; tries < 20 && named != std::vector{0}; ++tries) {
    asio::io_context io;
    const auto world = local_world(io.get_executor(), 4);
    std::array<std::array<int, 1>, 4> values{};
    world[1].broadcast(values[1], 0, asio::detached);
    world[3].broadcast(values[3], 0, asio::detached);
    world[2].broadcast(values[2], 0, {.timeout = 80ms},
                       [&](const error& e) { named.assign(e.ranks().begin(), e.ranks().end()); });
    io.run();
  }
  CHECK(named == std::vector{0});
}

}  // namespace
}  // namespace convene::test
