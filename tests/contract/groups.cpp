// Groups coming and going: split, shrink, failed, abort and close.

#include <algorithm>
#include <set>

#include <asio/cancel_after.hpp>

#include "contract/trial.hpp"

namespace convene::test {
namespace {

SCENARIO(split_orders_by_key_and_then_rank) {
  for (int colors = 1; colors <= 3; ++colors) {
    // With three, one color is negative.
    const auto color_of = [colors](int rank) { return 1 - rank % colors; };
    const auto key_of = [](int rank) { return -rank / 3; };
    const int color = color_of(world.rank());
    const communicator part = co_await world.split(color, key_of(world.rank()));
    EXPECT(static_cast<bool>(part) == (color >= 0));
    if (!part) continue;

    std::vector<int> expected;
    for (int rank = 0; rank < world.size(); ++rank) {
      if (color_of(rank) == color) expected.push_back(rank);
    }
    std::ranges::sort(expected, {}, [&](int rank) { return std::pair(key_of(rank), rank); });
    const std::vector<int> members = co_await collect(part, world.rank());
    EXPECT(members == expected);
    EXPECT(members[static_cast<std::size_t>(part.rank())] == world.rank());
    const communicator used = colors == 1 ? part : part.lane(0);
    for (const op_kind kind : data_collectives) {
      const trial_settings settings{
          .kind = kind, .count = colors == 2 ? 20011U : 3U, .root = part.size() - 1};
      co_await run_trial(used, settings);
    }
  }
}

SCENARIO(a_part_splits_again_and_uses_its_own_ranks) {
  const communicator reversed = co_await world.split(0, -world.rank());
  const communicator half = co_await reversed.lane(5).split(reversed.rank() % 2, 0);
  const std::vector<int> members = co_await collect(half, world.rank());
  const std::array own{world.rank()};
  std::array received{-1};
  const pending<> sending = half.send(own, next_rank(half), eager);
  co_await half.recv(received, previous_rank(half));
  co_await sending.wait();
  EXPECT(received[0] == members[static_cast<std::size_t>(previous_rank(half))]);

  co_await world.barrier();
  if (reversed.rank() == 0) reversed.abort();
  const error cause = co_await reversed.failed();
  EXPECT(cause == errc::aborted && names_only(cause, 0));
  co_await expect_usable(world);
}

step expect_one_id(communicator group) {
  std::array id{group.id()};
  co_await group.broadcast(id, 0);
  EXPECT(id[0] == group.id());
}

SCENARIO(every_communicator_has_an_id_of_its_own) {
  std::vector<communicator> all{world, world.lane(0), world.lane(1)};
  all.push_back(all[1].lane(0));
  all.push_back(all[2].lane(0));
  for (int again = 0; again < 2; ++again) {
    // The same calls on a lane that is opened again must not give the same groups.
    const communicator lane = world.lane(2);
    all.push_back(co_await lane.split(world.rank() % 2, -world.rank()));
    all.push_back(all.back().lane(0));
    all.push_back(co_await lane.shrink());
    all.push_back(co_await world.shrink());
  }
  std::set<std::uint64_t> ids;
  for (const communicator& c : all) {
    co_await expect_one_id(c);
    ids.insert(c.id());
  }
  EXPECT(ids.size() == all.size());
  const std::vector<int> parts = co_await collect(world, static_cast<int>(all[5].id()));
  for (std::size_t rank = 0; rank < parts.size(); ++rank)
    EXPECT((parts[rank] == parts[0]) == (rank % 2 == 0));
}

SCENARIO(members_are_ranks_of_the_world) {
  const communicator reversed = co_await world.split(0, -world.rank());
  const communicator half = (co_await reversed.split(world.rank() % 2, 0)).lane(1);
  for (const communicator& c : std::array{world, reversed, half}) {
    const std::vector<int> members = co_await collect(c, world.rank());
    EXPECT(c.members() == members);
    for (int rank = 0; rank < c.size(); ++rank) {
      const int member = members[static_cast<std::size_t>(rank)];
      EXPECT(c.rank_of(member) == rank && c.transport(rank) == world.transport(member));
    }
  }
}

SCENARIO(a_part_outlives_its_world) {
  const communicator part = co_await world.split(world.rank() % 2, 0);
  const error e = co_await outcome_of(world.barrier());
  world.abort();
  EXPECT(!e || e == errc::aborted);
  co_await world.close();
  co_await expect_usable(part);
  co_await part.close();
}

SCENARIO(a_split_that_timed_out_can_be_tried_again) {
  if (world.size() == 1) co_return;
  const int late = world.size() - 1;
  if (world.rank() == late) co_await world.recv({}, 0);
  const options opts{.timeout = world.rank() == 0 ? 2ms : forever};
  const auto [e, none] = co_await world.split(0, 0, opts, asio::as_tuple);
  if (world.rank() == 0) co_await world.send({}, late);
  if (e || world.rank() == 0 || world.rank() == late) {
    EXPECT_ERROR(e, errc::timed_out, "split: rank 0 timed out");
    EXPECT(!none);
  }
  co_await expect_usable(co_await world.split(0, 0));
}

SCENARIO(shrink_mends_an_aborted_group) {
  communicator group = world;
  for (int round = 0; round < 3; ++round) {
    co_await report_to(group, 0);
    // The ranks are not even at the same collective.
    std::vector<pending<>> started;
    while (std::ssize(started) < group.rank()) started.push_back(group.barrier(eager));
    if (group.rank() == 0) group.abort();
    const error cause = co_await group.failed();
    EXPECT_ERROR(cause, errc::aborted, "aborted by rank 0");
    group = co_await group.shrink();
    EXPECT(group.rank() == world.rank() && group.size() == world.size());
    co_await expect_usable(group);
  }
}

SCENARIO(shrink_leaves_out_a_rank_that_has_left) {
  if (world.rank() == 0) co_return;
  const communicator rest = co_await world.shrink();
  EXPECT(rest.rank() == world.rank() - 1 && rest.size() == world.size() - 1);
  co_await expect_usable(rest);
}

SCENARIO(a_shrink_that_timed_out_can_be_tried_again) {
  if (world.size() == 1) co_return;
  const int late = world.size() - 1;
  if (world.rank() == late) co_await world.recv({}, 0);
  const options opts{.timeout = world.rank() == 0 ? 2ms : forever};
  const auto [e, none] = co_await world.shrink(opts, asio::as_tuple);
  if (world.rank() == 0) co_await world.send({}, late);
  EXPECT_ERROR(e, errc::timed_out, "shrink: rank 0 timed out after 2 ms, waiting for rank");
  EXPECT(!none && e.ranks().back() == late);
  // Otherwise a slow rank could learn of the retry's group first, and get that from its first call.
  co_await report_to(world, 0);
  const communicator again = co_await world.shrink();
  EXPECT(again.size() == world.size());
  co_await expect_usable(again);
}

/// However far the cancelled shrink had got, trying again ends with one group of all ranks.
SCENARIO(a_cancelled_shrink_never_divides_the_living) {
  communicator group = world;
  for (std::uint64_t round = 0; round < 24; ++round) {
    const std::uint64_t dice = mix(mix(round) + static_cast<std::uint64_t>(world.rank()));
    communicator next;
    for (int tries = 0; !next; ++tries) {
      const pending<communicator> started = group.shrink(eager);
      const bool cancels = tries == 0 && dice % 3 == 0;
      const auto delay = cancels ? std::chrono::microseconds(dice % 200) : 1h;
      error e;
      std::tie(e, next) = co_await started.wait(asio::cancel_after(delay, asio::as_tuple));
      EXPECT_IN(e.message(), !e || (e == errc::cancelled && tries < world.size()));
    }
    group = next;
    EXPECT(group.size() == world.size());
    co_await expect_usable(group);
  }
}

SCENARIO(failed_outlasts_errors_that_break_nothing) {
  const pending<error> watch = world.failed(eager);
  const error timeout = co_await outcome_of(world.recv({}, 0, {.timeout = 1ms}));
  EXPECT(timeout == errc::timed_out);
  const error rejection = co_await outcome_of(world.broadcast({}, -1));
  EXPECT(rejection == errc::invalid_argument);
  world.lane(1).abort();
  co_await expect_usable(world);
  EXPECT(!watch.ready());
  co_await world.close();
  const auto [e, cause] = co_await watch.wait(asio::as_tuple);
  EXPECT_ERROR(e, errc::closed, "failed: the communicator has been closed");
  EXPECT(!cause);
}

SCENARIO(closing_delivers_what_was_sent) {
  const int last = world.size() - 1;
  const bytes message = random_bytes(50000, 7);
  if (world.rank() == 0) {
    std::vector<bytes> own(last == 0 ? 15 : 0, bytes(message.size()));
    std::vector<pending<>> transfers;
    transfers.reserve(30);
    for (int i = 0; i < 15; ++i) transfers.push_back(world.send(message, last, eager));
    for (bytes& received : own) transfers.push_back(world.recv(received, 0, eager));
    co_await world.close();
    co_await wait_all(transfers);
    for (const bytes& received : own) EXPECT(received == message);
    const error e = co_await outcome_of(world.barrier());
    EXPECT_ERROR(e, errc::closed, "barrier: the communicator has been closed");
    co_return;
  }
  if (world.rank() == last) {
    co_await pause(30ms);
    for (int i = 0; i < 15; ++i) {
      bytes received(message.size());
      co_await world.recv(received, 0);
      EXPECT(received == message);
    }
  }
  const error unsent = co_await outcome_of(world.recv({}, 0));
  EXPECT_ERROR(unsent, errc::closed, "rank 0 has left");
  const error unstarted = co_await outcome_of(world.barrier());
  EXPECT_ERROR(unstarted, errc::closed, "has left");
}

}  // namespace
}  // namespace convene::test
