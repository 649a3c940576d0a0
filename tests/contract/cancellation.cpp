// Cancellation and timeouts: contract rule 7.

#include <deque>

#include <asio/cancel_after.hpp>

#include "contract/trial.hpp"

namespace convene::test {
namespace {

/// The last rank starts only after rank 0, and perhaps every other, has cancelled.
step cancel_before_the_last_starts(communicator world, trial_settings settings, bool several) {
  const int late = world.size() - 1;
  trial t(world, settings);
  if (world.rank() == late) co_await report_to(world, late);
  const bool cancels = world.rank() == 0 || (several && world.rank() != late);
  const auto delay = cancels ? std::chrono::microseconds(settings.seed % 3 * 200) : 1h;
  const auto [e] = co_await t.operation()(asio::cancel_after(delay, asio::as_tuple));
  if (world.rank() != late) co_await report_to(world, late);
  if (e || world.rank() == 0 || world.rank() == late) {
    EXPECT_ERROR(e, errc::cancelled, several ? "cancelled by rank" : "cancelled by rank 0");
  } else {
    t.verify();
  }
  t.reuse();
  co_await expect_usable(world);
  t.verify();
}

SCENARIO(a_late_rank_fails_what_others_cancelled) {
  if (world.size() == 1) co_return;
  for (std::uint64_t i = 0; i < 4 * data_collectives.size(); ++i) {
    const trial_settings settings{
        .kind = data_collectives[i / 4], .count = i % 2 == 0 ? 5U : 20011U, .seed = i};
    co_await cancel_before_the_last_starts(world, settings, i % 4 >= 2);
  }
}

SCENARIO(cancelling_one_of_many_ends_only_that_one) {
  if (world.size() == 1) co_return;
  const int late = world.size() - 1;
  std::deque<trial> trials;
  std::vector<pending<>> started;
  if (world.rank() == late) co_await world.recv({}, 0);
  // More than run at once, so that some are cancelled before they have begun.
  for (std::uint64_t i = 0; i < 100; ++i) {
    const trial_settings settings{.kind = op_kind::all_reduce, .count = 1 + i % 4 * 900, .seed = i};
    started.push_back(trials.emplace_back(world, settings).operation()(eager));
  }
  for (std::size_t i = 0; world.rank() == 0 && i < started.size(); i += 7) started[i] = {};
  if (world.rank() == 0) co_await world.send({}, late);
  for (std::size_t i = 0; i < started.size(); ++i) {
    if (!started[i]) continue;
    const error e = co_await outcome_of(started[i].wait());
    if (i % 7 == 0) {
      EXPECT_ERROR(e, errc::cancelled, "cancelled by rank 0");
    } else {
      EXPECT_IN(e.message(), !e);
      trials[i].verify();
    }
  }
}

SCENARIO(a_timeout_names_the_absent_rank) {
  if (world.size() == 1) co_return;
  const int absent = world.size() - 1;
  co_await world.barrier();  // Otherwise it may be NCCL that is late.
  for (const std::size_t count : std::array<std::size_t, 2>{1, 200001}) {
    trial t(world, {.kind = op_kind::all_reduce,
                    .count = count,
                    .opts = {.timeout = world.rank() == 0 ? 20ms : forever}});
    if (world.rank() == absent) co_await world.recv({}, 0);
    const error e = co_await outcome_of(t.operation());
    if (world.rank() == 0) co_await world.send({}, absent);
    EXPECT_ERROR(e, errc::timed_out, "all_reduce: rank 0 timed out after 20 ms, waiting for rank");
    EXPECT(!e.ranks().empty() && e.ranks().front() != 0 && e.ranks().back() == absent);
    t.reuse();
    co_await expect_usable(world);
    t.verify();
  }
}

/// The default timeout and the other limit are so long that a wrong choice would hang the test.
SCENARIO(the_earlier_of_a_deadline_and_a_timeout_ends_a_wait) {
  using clock = std::chrono::steady_clock;
  std::array value{0};
  const auto receive = [&](const options& opts) {
    return outcome_of(world.recv(value, previous_rank(world), opts));
  };
  const clock::time_point soon = clock::now() + 2ms;
  const error at_deadline = co_await receive({.timeout = 1h, .deadline = soon});
  EXPECT_ERROR(at_deadline, errc::timed_out, "recv: ");
  EXPECT(clock::now() >= soon);
  const error at_timeout = co_await receive({.timeout = 1ms, .deadline = soon + 1h});
  EXPECT_ERROR(at_timeout, errc::timed_out, "timed out after 1 ms");
  const error long_ago = co_await receive({.deadline = clock::time_point::min()});
  EXPECT_ERROR(long_ago, errc::timed_out, "timed out after 0 ");

  // A deferred operation has only what is left when it starts.
  auto deferred = world.recv(value, previous_rank(world), {.deadline = clock::now() + 1ms});
  co_await pause(1ms);
  const error late = co_await outcome_of(std::move(deferred));
  EXPECT_ERROR(late, errc::timed_out, "timed out after 0 ");
  co_await world.barrier({.deadline = clock::time_point::max()});
}

SCENARIO(a_deadline_ends_a_collective_on_every_rank) {
  if (world.size() == 1) co_return;
  const int absent = world.size() - 1;
  co_await world.barrier();  // Otherwise it may be NCCL that is late.
  options opts;
  if (world.rank() == 0) opts.deadline = std::chrono::steady_clock::now() + 2ms;
  const trial t(world, {.kind = op_kind::all_reduce, .count = 1, .opts = opts});
  if (world.rank() == absent) co_await world.recv({}, 0);
  const error e = co_await outcome_of(t.operation());
  if (world.rank() == 0) co_await world.send({}, absent);
  EXPECT_ERROR(e, errc::timed_out, "all_reduce: rank 0 timed out");
  co_await expect_usable(world);
}

/// Whatever the moment, a rank has the right result or an error, and its buffers are its own again.
SCENARIO(cancelling_races_completion) {
  std::deque<trial> ended;
  for (std::uint64_t i = 0; i < 120; ++i) {
    const std::uint64_t dice = mix(i);
    const trial_settings settings{.kind = data_collectives[dice % data_collectives.size()],
                                  .count = i % 3 == 0 ? 30011U : 5U,
                                  .in_place = i % 2 == 0,
                                  .seed = i};
    trial& t = ended.emplace_back(world, settings);
    const std::uint64_t own_dice = mix(dice + static_cast<std::uint64_t>(world.rank()));
    const auto delay = own_dice % 3 == 0 ? std::chrono::microseconds(own_dice % 400) : 1h;
    const auto [e] = co_await t.operation()(asio::cancel_after(delay, asio::as_tuple));
    if (e) {
      EXPECT_ERROR(e, errc::cancelled, "cancelled by rank");
    } else {
      t.verify();
    }
    t.reuse();
    if (i % 2 == 0) ended.pop_back();  // Freed, for AddressSanitizer to watch.
  }
  co_await expect_usable(world);
  for (const trial& t : ended) t.verify();
}

SCENARIO(dropping_a_pending_frees_its_buffers) {
  if (world.size() == 1) co_return;
  for (const std::size_t count : std::array<std::size_t, 2>{2, 400001}) {
    if (world.rank() == 0) {
      {
        std::vector<int> data(count);
        const pending<> dropped = world.all_reduce(data, data, eager);
      }
      co_await world.send({}, 1);
    } else {
      if (world.rank() == 1) co_await world.recv({}, 0);
      std::vector<int> data(count);
      const error e = co_await outcome_of(world.all_reduce(data, data));
      if (world.rank() == 1) EXPECT_ERROR(e, errc::cancelled, "cancelled by rank 0");
    }
    co_await expect_usable(world);
  }
}

SCENARIO(a_cancelled_receive_leaves_the_message) {
  std::array value{-1};
  const auto [e] =
      co_await world.recv(value, previous_rank(world), asio::cancel_after(1ms, asio::as_tuple));
  EXPECT_ERROR(e, errc::cancelled, "recv: cancelled");
  co_await world.barrier();
  const std::array mine{world.rank()};
  const pending<> sending = world.send(mine, next_rank(world), eager);
  co_await world.recv(value, previous_rank(world));
  co_await sending.wait();
  EXPECT(value[0] == previous_rank(world));
}

SCENARIO(a_cancelled_send_fails_its_receive) {
  bytes data(500000);
  const error sender = co_await outcome_of(world.send(data, next_rank(world), {.timeout = 1ms}));
  EXPECT_ERROR(sender, errc::timed_out, "send: ");
  co_await world.barrier();
  const error receiver = co_await outcome_of(world.recv(data, previous_rank(world)));
  EXPECT_ERROR(receiver, errc::timed_out, fmt::format("rank {} timed out", previous_rank(world)));
}

}  // namespace
}  // namespace convene::test
