// `agree`, `evict` and `epoch`.

#include <asio/cancel_after.hpp>

#include "contract/scenario.hpp"

namespace convene::test {
namespace {

SCENARIO(agree_is_true_only_if_every_flag_is) {
  for (int dissenter = -1; dissenter < world.size(); ++dissenter) {
    const bool answer = co_await world.agree(world.rank() != dissenter);
    EXPECT(answer == (dissenter < 0));
  }
  const communicator lane = world.lane(1);
  const pending<bool> first = lane.agree(world.rank() != 0, eager);
  const pending<bool> second = lane.agree(true, eager);
  co_await expect_usable(lane);
  const bool second_answer = co_await second.wait();
  const bool first_answer = co_await first.wait();
  EXPECT(second_answer && !first_answer);
}

SCENARIO(agree_works_on_a_broken_communicator) {
  if (world.rank() == 0) world.abort();
  const error e = co_await outcome_of(world.barrier());
  EXPECT(e == errc::aborted);
  const bool answer = co_await world.agree(true);
  EXPECT(answer);
}

SCENARIO(agree_is_false_if_a_member_leaves_without_voting) {
  if (world.rank() == 0) co_return;
  const bool answer = co_await world.agree(true);
  EXPECT(!answer);
}

/// A tight timeout lets an all-reduce succeed on some ranks and fail on others.
HOST_SCENARIO(agree_settles_whether_a_collective_has_succeeded_everywhere) {
  for (int round = 0; round < 40; ++round) {
    const communicator lane = world.lane(static_cast<std::uint64_t>(round));
    std::array value{1};
    const std::chrono::microseconds delay(round % 2 == 0 ? 5 * round : 60'000'000);
    const auto [e] =
        co_await lane.all_reduce(value, value, asio::cancel_after(delay, asio::as_tuple));
    const bool answer = co_await world.agree(!e);
    const std::vector<int> failed = co_await collect(world, e ? 1 : 0);
    EXPECT(answer == (std::ranges::count(failed, 1) == 0));
  }
}

SCENARIO(a_cancelled_agree_resumes_at_the_next_call) {
  for (std::uint64_t round = 0; round < 24; ++round) {
    const std::uint64_t dice = mix(mix(round) + static_cast<std::uint64_t>(world.rank()));
    const bool flag = round % 2 == 0 || world.rank() != 0;
    error e(errc::cancelled);
    bool answer = false;
    for (int tries = 0; e; ++tries) {
      EXPECT_IN(e.message(), e == errc::cancelled && tries <= world.size());
      const auto delay = tries == 0 && dice % 3 == 0 ? std::chrono::microseconds(dice % 200) : 1h;
      std::tie(e, answer) = co_await world.agree(flag, asio::cancel_after(delay, asio::as_tuple));
    }
    EXPECT(answer == (round % 2 == 0));
  }
}

SCENARIO(a_resumed_agree_cannot_take_a_vote_back) {
  if (world.size() == 1) co_return;
  const communicator lane = world.lane(1);
  if (world.rank() == 0) {
    const auto [late, none] = co_await lane.agree(true, {.timeout = 2ms}, asio::as_tuple);
    EXPECT_ERROR(late, errc::timed_out, "agree: rank 0 timed out after 2 ms, waiting for rank");
    const auto [refused, unknown] = co_await lane.agree(false, asio::as_tuple);
    EXPECT_ERROR(refused, errc::invalid_argument, "in which it voted true");
  }
  co_await world.barrier();
}

SCENARIO(an_evicted_rank_is_left_out_and_learns_why) {
  const int stuck = world.size() - 1;
  if (stuck == 0) co_return;
  const std::string text = fmt::format("rank {} was evicted by rank 0", stuck);
  const communicator group = co_await world.split(0, 0);
  const communicator lane = group.lane(1);
  if (world.rank() == stuck) {
    co_await world.recv({}, 0);  // By now the others have gone on.
    const error e = co_await outcome_of(lane.recv({}, 0));
    EXPECT_ERROR(e, errc::peer_lost, text);
    const auto [left_out, none] = co_await group.shrink(asio::as_tuple);
    EXPECT_ERROR(left_out, errc::peer_lost, text);
    const auto [unknown, answer] = co_await group.agree(true, asio::as_tuple);
    EXPECT_ERROR(unknown, errc::peer_lost, text);
  } else {
    const pending<> waiting = lane.barrier(eager);
    const pending<bool> vote = group.agree(true, eager);
    if (world.rank() == 0) group.evict(stuck);
    const error e = co_await outcome_of(waiting.wait());
    EXPECT_ERROR(e, errc::peer_lost, text);
    const bool answer = co_await vote.wait();
    EXPECT(names_only(e, stuck) && !answer);
    const communicator rest = co_await group.shrink();
    EXPECT(rest.size() == stuck && rest.epoch() == 1);
    co_await expect_usable(rest);
    if (world.rank() == 0) co_await world.send({}, stuck);
  }
  co_await expect_usable(world);
}

SCENARIO(evicted_ranks_count_against_the_quorum) {
  const int last = world.size() - 1;
  if (last == 0) co_return;
  const communicator group = co_await world.split(0, 0);
  for (int rank = 0; rank < last && world.rank() == last; ++rank) group.evict(rank);
  if (world.rank() == last) {
    const auto [e, none] = co_await group.shrink(asio::as_tuple);
    EXPECT_ERROR(e, errc::no_quorum, "has no quorum");
  }
  co_await world.barrier();
}

SCENARIO(evict_refuses_a_rank_that_is_not_there) {
  for (const int rank : {-1, world.size()}) {
    error e;
    try {
      world.evict(rank);
    } catch (const exception& thrown) {
      e = thrown.error();
    }
    EXPECT_ERROR(e, errc::invalid_argument, "evict: the rank is");
  }
  co_await expect_usable(world);
}

SCENARIO(the_epoch_rises_only_with_a_change_of_members) {
  const communicator once = co_await world.shrink();
  const communicator twice = co_await once.shrink();
  const communicator part = co_await twice.split(0, 0);
  EXPECT(world.epoch() == 0 && once.epoch() == 1 && twice.epoch() == 2);
  EXPECT(part.epoch() == 2 && part.lane(1).epoch() == 2 && communicator().epoch() == 0);
}

}  // namespace
}  // namespace convene::test
