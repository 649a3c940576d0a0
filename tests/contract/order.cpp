// What matches what (rule 3), and starting from any thread (rule 2).

#include <cstring>
#include <deque>
#include <thread>

#include <asio/use_future.hpp>

#include "contract/trial.hpp"

namespace convene::test {
namespace {

std::int64_t now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

SCENARIO(barrier_waits_for_every_rank) {
  for (int late = 0; late < world.size(); ++late) {
    if (world.rank() == late) co_await pause(3ms);
    std::array entered{now()};
    co_await world.barrier();
    const std::int64_t left = now();
    co_await world.all_reduce(entered, entered, {.op = reduce_op::max});
    EXPECT(left >= entered[0]);
  }
}

SCENARIO(mixed_collectives_in_flight) {
  std::deque<trial> trials;
  std::vector<pending<>> started;
  for (std::uint64_t i = 0; i < 200; ++i) {
    const trial_settings settings{.kind = data_collectives[mix(i) % data_collectives.size()],
                                  .count = i % 25 == 0 ? 20011 : i,
                                  .root = static_cast<int>(i) % world.size(),
                                  .seed = i};
    started.push_back(trials.emplace_back(world, settings).operation()(eager));
    if (static_cast<int>(i) % 40 == world.rank()) co_await pause(1ms);
  }
  co_await wait_all(started);
  for (const trial& t : trials) t.verify();
}

NAMED_SCENARIO(a_hundred_thousand_in_flight) {
  std::vector<std::int64_t> values(100'000);
  std::vector<pending<>> started;
  // The last rank starts none until the first has started them all.
  if (world.rank() == world.size() - 1) co_await world.recv({}, 0);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<std::int64_t>(i);
    const std::span one(&values[i], 1);
    started.push_back(world.all_reduce(one, one, eager));
  }
  if (world.rank() == 0) co_await world.send({}, world.size() - 1);
  co_await wait_all(started);
  for (std::size_t i = 0; i < values.size(); ++i)
    EXPECT(values[i] == static_cast<std::int64_t>(i) * world.size());
}

SCENARIO(deferred_is_numbered_when_it_is_awaited) {
  std::array first{1};
  std::array second{10.0};
  if (world.rank() % 2 == 0) {
    auto later = world.all_reduce(second, second);
    co_await world.all_reduce(first, first);
    co_await std::move(later);
  } else {
    co_await world.all_reduce(first, first);
    co_await world.all_reduce(second, second);
  }
  EXPECT(first[0] == world.size() && second[0] == 10.0 * world.size());
}

SCENARIO(a_call_copies_its_counts) {
  const std::array mine{world.rank()};
  std::vector<int> all(static_cast<std::size_t>(world.size()));
  std::vector<std::size_t> counts(all.size(), 1);
  auto gathering = world.all_gather_v(mine, all, counts);
  counts.assign(1000, 77);
  co_await std::move(gathering);
  EXPECT(all.back() == world.size() - 1);
}

SCENARIO(sends_match_in_order_per_tag) {
  constexpr std::array<std::size_t, 8> sizes{300001, 0, 1, 65536, 8, 65537, 9, 1200003};
  const auto message = [&](int from, std::uint32_t tag, std::size_t i) {
    return random_bytes(sizes[i],
                        static_cast<std::uint64_t>(from) * 100 + tag * std::uint64_t{10} + i);
  };
  std::deque<bytes> outgoing;
  std::vector<pending<>> sends;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    for (std::uint32_t tag = 0; tag < 2; ++tag) {
      sends.push_back(world.send(outgoing.emplace_back(message(world.rank(), tag, i)),
                                 next_rank(world), {.tag = tag}, eager));
    }
  }
  co_await expect_usable(world);  // Unmatched sends hold nothing up.
  for (const std::uint32_t tag : std::array{1U, 0U}) {
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      bytes incoming(sizes[i]);
      co_await world.recv(incoming, previous_rank(world), {.tag = tag});
      EXPECT(incoming == message(previous_rank(world), tag, i));
    }
  }
  co_await wait_all(sends);
}

SCENARIO(a_rank_can_send_to_itself) {
  for (const std::size_t size : std::array<std::size_t, 2>{5, 700001}) {
    const bytes sent = random_bytes(size, 1);
    bytes received(size);
    const pending<> receiving = world.recv(received, world.rank(), eager);
    co_await world.send(sent, world.rank());
    co_await receiving.wait();
    EXPECT(received == sent);
  }
}

SCENARIO(more_is_sent_than_the_receiver_will_hold) {
  constexpr std::size_t messages = 100;
  const bytes sent = random_bytes(60000, static_cast<std::uint64_t>(world.rank()));
  std::vector<pending<>> sends;
  sends.reserve(2 * messages);
  for (std::size_t i = 0; i < 2 * messages; ++i)
    sends.push_back(world.send(sent, next_rank(world), eager));
  co_await world.barrier();
  EXPECT(!sends.back().ready());  // 12 MB exceeds the credit, so the last send is still waiting.
  co_await world.barrier();
  const bytes expected =
      random_bytes(sent.size(), static_cast<std::uint64_t>(previous_rank(world)));
  for (std::size_t i = 0; i < 2 * messages; ++i) {
    bytes received(sent.size());
    co_await world.recv(received, previous_rank(world));
    EXPECT(std::memcmp(received.data(), expected.data(), expected.size()) == 0);
  }
  co_await wait_all(sends);
}

/// One thread does collectives while two more send and receive, none of them running the loop.
SCENARIO(any_thread_may_start_operations) {
  constexpr int rounds = 100;
  std::atomic<int> wrong = 0;
  std::atomic<int> finished = 0;
  const auto in_thread = [&](auto body) {
    return std::jthread([&, body] {
      for (int i = 0; i < rounds; ++i) wrong += body(i) ? 0 : 1;
      ++finished;
    });
  };
  const std::array threads{in_thread([&](int i) {
                             std::vector<int> data(i % 10 == 0 ? 30000 : 3, i);
                             world.all_reduce(data, data, asio::use_future).get();
                             return data.back() == i * world.size();
                           }),
                           in_thread([&](int i) {
                             const std::array data{i};
                             world.send(data, next_rank(world), asio::use_future).get();
                             return true;
                           }),
                           in_thread([&](int i) {
                             std::array data{-1};
                             world.recv(data, previous_rank(world), asio::use_future).get();
                             return data[0] == i;
                           })};
  while (finished < 3) co_await pause(2ms);
  EXPECT(wrong == 0);
}

}  // namespace
}  // namespace convene::test
