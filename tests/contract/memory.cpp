// What a long-lived server needs: memory that stays flat, whatever its peers do.

#include "support/memory.hpp"

#include <convene/channel.hpp>
#include <convene/keyed.hpp>
#include <convene/object_store.hpp>
#include <convene/plan.hpp>

#include "contract/trial.hpp"
#include "support/filling.hpp"
#include "support/loop.hpp"
#include "transfer/samples.hpp"

namespace convene::test {
namespace {

constexpr std::ptrdiff_t mebibyte = 1 << 20;

void expect_growth_below(std::ptrdiff_t limit, std::ptrdiff_t before) {
  const std::ptrdiff_t growth = memory_in_use() - before;
  EXPECT_IN(fmt::format("after {} bytes more", growth), growth < limit);
}

/// Each lane has its own id. They end in every way: used, unused, aborted, and left by one rank.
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
      data[i] = std::vector<int>(i == 0 ? 40000 : i * i);
      fill_with(data[i], 1);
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
      EXPECT(e ? e == errc::cancelled : holds_only(data[i], world.size()));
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

/// Each round has a tag and an id of its own, and four transfers: a cancelled bundle, a whole one,
/// a value on a new channel, and an object. There are two ranks.
step transfer_in_every_way(communicator world, object_store store, std::uint64_t first,
                           std::uint64_t end) {
  const bundle value = sample(sort::tiny, 0);
  const int peer = next_rank(world);
  for (std::uint64_t round = first; round < end; ++round) {
    const options opts{.tag = static_cast<std::uint32_t>(round)};
    const object_ref own = store.put(value);
    const bundle own_message =
        bundle().set_metadata({reinterpret_cast<const char*>(&own), sizeof own});
    static_cast<void>(recv_bundle(world, any_rank, {.tag = ~opts.tag}, eager));
    static_cast<void>(send_bundle(world, value, peer, opts, eager));
    const pending<> sending = send_bundle(world, own_message, peer, opts, eager);
    const error cancelled = co_await error_of(recv_bundle(world, peer, opts));
    EXPECT_ERROR(cancelled, errc::cancelled, "recv_bundle");
    const bundle their_message = co_await recv_bundle(world, peer, opts);
    object_ref theirs;
    std::memcpy(static_cast<void*>(&theirs), their_message.metadata().data(), sizeof theirs);
    const bundle got = co_await store.get(theirs);

    // The reader of every other channel leaves a value behind.
    const channel out(world, round, world.rank(), {peer});
    const channel in(world, round, peer, {world.rank()});
    if (round % 2 == 0) co_await out.write(got);
    co_await out.write(got);
    const bundle back = co_await in.read();
    EXPECT(is_sample(world, back, sort::tiny, 0) && store.erase(own));
    co_await sending.wait();
    co_await world.barrier();
  }
}

NAMED_SCENARIO(transfers_leave_nothing) {
  const object_store store(world);
  const pending<> serving = store.serve(eager);
  co_await transfer_in_every_way(world, store, 0, 1000 / slowdown);
  const std::ptrdiff_t before = memory_in_use();
  co_await transfer_in_every_way(world, store, 1000, 1000 + 25000 / slowdown);
  expect_growth_below(mebibyte / 2, before);
}

/// Rank 0 gives up sends and receives, each with a key of its own, and then retries one key.
step abandon_keys(communicator world, std::uint64_t count) {
  const bundle value = sample(sort::tiny, 0);
  if (world.rank() == 1) {
    const bundle got = co_await recv_keyed(world, "request 0", 0);
    EXPECT(is_sample(world, got, sort::tiny, 0));
    co_return;
  }
  for (std::uint64_t id = 0; id < count; ++id) {
    const std::string key = fmt::format("request {}", id);
    static_cast<void>(send_keyed(world, key, value, 1, eager));
    static_cast<void>(recv_keyed(world, key, 1, eager));
    co_await asio::post(asio::deferred);
  }
  co_await send_keyed(world, "request 0", value, 1);
}

NAMED_SCENARIO(abandoned_keys_leave_nothing) {
  co_await abandon_keys(world, 10000 / slowdown);
  const std::ptrdiff_t before = memory_in_use();
  co_await abandon_keys(world, 1000000 / slowdown);
  expect_growth_below(mebibyte, before);
  co_await world.barrier();
  EXPECT(world.counters().held_entries == 0);
}

NAMED_SCENARIO(agreements_leave_nothing) {
  std::ptrdiff_t before = 0;
  for (std::uint64_t round = 0; round < 20000 / slowdown; ++round) {
    if (round == 1000 / slowdown) before = memory_in_use();
    const bool answer = co_await world.agree(true);
    EXPECT(answer);
  }
  expect_growth_below(mebibyte / 2, before);
}

/// Of every eight, one throws, one mismatches, one times out and one is large.
step execute_in_every_way(plan p, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    const tensor input(dtype::int32, shape(i % 8 == 7 ? 10000 : i % 8));
    options opts;
    if (i % 8 == 3) opts.timeout = 0s;
    const error e = co_await error_of(p.execute(input, opts));
    EXPECT_IN(e.message(), i % 8 == 3 || static_cast<bool>(e) == (i % 8 == 1 || i % 8 == 2));
  }
}

NAMED_SCENARIO(graphs_leave_nothing) {
  std::size_t calls = 0;
  std::ptrdiff_t before = 0;
  const auto same = [&](const tensor& in) {
    if (++calls == 2000 / slowdown) before = memory_in_use();
    return in;
  };
  const auto picky = [&](const tensor& in) {
    if (in.size() == 1) throw std::domain_error("no");
    return in.size() == 2 ? tensor() : same(in);
  };
  graph g;
  const node x = g.input();
  g.output(g.all_reduce({g.task(0, same, x), g.task(1, picky, x)}));
  const plan p = co_await compile(world, g, 0);
  if (world.rank() == 0) co_await execute_in_every_way(p, 40000 / slowdown);
  if (world.rank() == 1) co_await p.serve();
  expect_growth_below(mebibyte / 2, before);
  co_await p.close();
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
      // 125 MiB are sent. The credit is 4 MiB, and the pool rounds sizes up.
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
