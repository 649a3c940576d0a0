// What a long-lived server needs: memory that stays flat, whatever its peers do.

#include "support/memory.hpp"

#include "contract/trial.hpp"
#include "support/loop.hpp"

namespace convene::test {
namespace {

constexpr std::ptrdiff_t mebibyte = 1 << 20;

void expect_growth_below(std::ptrdiff_t limit, std::ptrdiff_t before) {
  const std::ptrdiff_t growth = memory_in_use() - before;
  EXPECT_IN(fmt::format("after {} bytes more", growth), growth < limit);
}

/// Each has an id of its own. They end in every way: used, unused, aborted, and left by one rank.
step use_short_lanes(communicator world, std::uint64_t first, std::uint64_t end) {
  std::array<std::array<std::uint64_t, 1>, 50> values{};
  std::array<pending<>, values.size()> started;
  for (std::uint64_t batch = first; batch < end; batch += values.size()) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      const communicator lane = world.lane(batch + i);
      values[i][0] = batch + i;
      if (i == 1 && world.rank() == 0) lane.abort();
      const bool unused = i == 0 || (i == 2 && world.rank() == 0);
      started[i] = unused ? pending<>() : lane.all_reduce(values[i], values[i], eager);
    }
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (!started[i]) continue;
      const auto [e] = co_await started[i].wait(asio::as_tuple);
      EXPECT_IN(e.message(), i == 1 ? e == errc::aborted : (i == 2 ? e == errc::closed : !e));
      EXPECT(e || values[i][0] == (batch + i) * static_cast<std::uint64_t>(world.size()));
    }
  }
}

NAMED_SCENARIO(a_million_lanes_leave_nothing) {
  const std::ptrdiff_t before = memory_in_use();
  co_await use_short_lanes(world, 0, 1000000 / slowdown);
  expect_growth_below(2 * mebibyte, before);
}

/// Such lanes give a rank no reason to read its links.
NAMED_SCENARIO(lanes_that_never_wait_leave_nothing) {
  const std::ptrdiff_t before = memory_in_use();
  // So that neither rank gets far ahead, they share a thread and take turns.
  for (std::uint64_t id = 0; id < 300000 / slowdown; ++id) {
    static_cast<void>(world.lane(id));
    co_await asio::post(asio::deferred);
  }
  expect_growth_below(2 * mebibyte, before);
  co_await expect_usable(world);
}

/// In each round one rank cancels a burst of operations, each at a moment of its own.
step cancel_at_random(communicator world, std::uint64_t seed, std::uint64_t cancellations) {
  std::vector<std::vector<int>> data(20);
  std::vector<pending<>> started(data.size());
  for (std::uint64_t round = seed, done = 0; done < cancellations; ++round) {
    const bool cancels = static_cast<int>(mix(round) % 1024) % world.size() == world.rank();
    int cancelled = 0;
    for (std::size_t i = 0; i < data.size(); ++i) {
      data[i] = std::vector(i == 0 ? 40000 : i * i, 1);
      started[i] = world.all_reduce(data[i], data[i], eager);
    }
    for (std::size_t i = 0; cancels && i < data.size(); ++i) {
      if (mix(round + i) % 4 == 0) co_await asio::post(asio::deferred);
      cancelled += started[i].ready() ? 0 : 1;
      started[i] = {};
      data[i] = std::vector<int>();
    }
    for (std::size_t i = 0; !cancels && i < data.size(); ++i) {
      const auto [e] = co_await started[i].wait(asio::as_tuple);
      EXPECT(e ? e == errc::cancelled : data[i] == std::vector(data[i].size(), world.size()));
    }
    for (const int count : co_await collect(world, cancelled))
      done += static_cast<std::uint64_t>(count);
  }
}

NAMED_SCENARIO(cancellations_leave_nothing) {
  co_await cancel_at_random(world, 0, 10000 / slowdown);
  const std::ptrdiff_t before = memory_in_use();
  const std::ptrdiff_t descriptors = entries_in("/proc/self/fd");
  co_await cancel_at_random(world, 1000000, 100000 / slowdown);
  expect_growth_below(2 * mebibyte, before);
  EXPECT(entries_in("/proc/self/fd") == descriptors);
  co_await world.barrier();  // A rank that left would take descriptors with it.
}

/// The receiver's loop reads its links all the time, as a server's does, but seldom receives.
NAMED_SCENARIO(a_fast_sender_does_not_grow_its_receiver) {
  constexpr int messages = 8000;
  std::vector<int> data(4096);
  const pending<error> watch = world.failed(eager);
  const std::ptrdiff_t before = memory_in_use();
  for (int i = 0; i < messages && world.rank() == 0; ++i) {
    data.back() = i;
    co_await world.send(data, 1);
  }
  for (int i = 0; i < messages && world.rank() == 1; ++i) {
    if (i % 500 == 0) {
      co_await pause(20ms);
      // 125 MiB are sent. The budget is 4, and the pool rounds sizes up.
      expect_growth_below(12 * mebibyte, before);
    }
    co_await world.recv(data, 0);
    EXPECT(data.back() == i);
  }
}

NAMED_SCENARIO(a_flood_breaks_only_the_lane_that_it_is_on) {
  const communicator flooded = world.lane(1);
  const pending<error> watch = flooded.failed(eager);
  for (std::uint64_t id = 0; world.rank() == 0 && !watch.ready(); ++id) {
    EXPECT(id < 2000000);
    co_await flooded.lane(id).close();
  }
  const error cause = co_await watch.wait();
  EXPECT_ERROR(cause, errc::limit_exceeded, "rank 0 is too far ahead");
  co_await expect_usable(world);
}

}  // namespace
}  // namespace convene::test
