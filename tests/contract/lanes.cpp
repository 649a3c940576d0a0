// Lanes: contract rule 4.

#include <algorithm>
#include <numeric>
#include <random>

#include "contract/trial.hpp"

namespace convene::test {
namespace {

step serve_request(communicator world, std::uint64_t id, std::chrono::microseconds delay) {
  co_await pause(delay);
  const communicator lane = world.lane(mix(id));
  EXPECT(lane.rank() == world.rank() && lane.size() == world.size());
  for (std::uint64_t seed = 3 * id; seed < 3 * id + 3; ++seed) {
    // Many requests make the same calls, so only the data shows a mix-up.
    const trial_settings settings{.kind = data_collectives[mix(seed) % data_collectives.size()],
                                  .count = id % 8 == 0 ? 20011U : 7U,
                                  .seed = seed};
    co_await run_trial(lane, settings);
  }
  const std::array sent{id};
  std::array<std::uint64_t, 1> received{};
  const pending<> sending = lane.send(sent, next_rank(lane), eager);
  co_await lane.recv(received, previous_rank(lane));
  co_await sending.wait();
  EXPECT(received == sent);
}

SCENARIO(requests_in_any_order_get_their_own_results) {
  std::vector<std::uint64_t> ids(100);
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::shuffle(ids, std::mt19937(static_cast<unsigned>(world.rank())));
  std::vector<step> requests;
  requests.reserve(ids.size() + 1);
  for (const std::uint64_t id : ids)
    requests.push_back(serve_request(world, id, 50us * std::ssize(requests)));
  requests.push_back(expect_usable(world));
  co_await together(std::move(requests));
}

SCENARIO(the_same_openings_of_an_id_meet) {
  // Rank 0 opens them all before the others open any.
  std::vector<std::array<int, 1>> values(20);
  std::vector<pending<>> started;
  started.reserve(values.size());
  if (world.rank() != 0) co_await world.barrier();
  for (auto& value : values) {
    value[0] = static_cast<int>(started.size());
    started.push_back(world.lane(7).all_reduce(value, value, eager));
  }
  if (world.rank() == 0) co_await world.barrier();
  co_await wait_all(started);
  for (std::size_t i = 0; i < values.size(); ++i)
    EXPECT(values[i][0] == static_cast<int>(i) * world.size());
}

SCENARIO(ids_belong_to_the_parent) {
  const std::array lanes{world.lane(1), world.lane(2)};
  const std::array inner{lanes[0].lane(1), lanes[1].lane(1)};
  std::vector<step> steps;
  for (const communicator& lane : std::array{world, lanes[0], lanes[1], inner[0], inner[1]})
    steps.push_back(
        run_trial(lane, {.kind = op_kind::all_reduce, .count = 3, .seed = steps.size()}));
  std::rotate(steps.begin(), steps.begin() + world.rank() % 5, steps.end());
  co_await together(std::move(steps));
}

step throw_between_collectives(communicator lane, int thrower) {
  co_await expect_usable(lane);
  if (lane.rank() == thrower) throw std::range_error("a bad request");
  const error e = co_await outcome_of(lane.barrier({.timeout = forever}));
  EXPECT_ERROR(e, errc::closed, "has left lane 3");
}

SCENARIO(a_coroutine_that_throws_fails_its_lane) {
  for (int thrower = 0; thrower < world.size(); ++thrower) {
    try {
      co_await throw_between_collectives(world.lane(3), thrower);
    } catch (const std::range_error&) {
      EXPECT(world.rank() == thrower);
    }
    co_await expect_usable(world);
  }
}

SCENARIO(an_abort_ends_one_lane_and_those_within_it) {
  const communicator other = world.lane(1);
  const communicator lane = world.lane(2);
  const communicator inner = lane.lane(1);
  const int culprit = world.size() - 1;
  std::vector<int> data(100000);
  const pending<> receiving = lane.recv({}, culprit, eager);
  const pending<> unharmed = other.barrier(eager);
  if (world.rank() == culprit) lane.abort();
  const std::string text = fmt::format("aborted by rank {}", culprit);
  for (const communicator& broken : std::array{lane, inner, lane.lane(2)}) {
    const error e = co_await outcome_of(broken.all_reduce(data, data));
    EXPECT_ERROR(e, errc::aborted, text);
    const error cause = co_await broken.failed();
    EXPECT_ERROR(cause, errc::aborted, text);
    EXPECT(names_only(cause, culprit));
  }
  const error e = co_await outcome_of(receiving.wait());
  EXPECT_ERROR(e, errc::aborted, text);
  co_await unharmed.wait();
  co_await lane.close();
  co_await expect_usable(world.lane(2));
  co_await expect_usable(world);
}

SCENARIO(closing_a_lane_ends_only_that_lane) {
  const communicator lane = world.lane(1);
  const trial t(lane, {.kind = op_kind::all_reduce, .count = 50000});
  const pending<> started = t.operation()(eager);
  if (world.rank() == 0) co_await lane.close();
  const error e = co_await outcome_of(lane.barrier());
  EXPECT_ERROR(e, errc::closed, world.rank() == 0 ? "has been closed" : "has left lane 1");
  co_await started.wait();
  t.verify();
  co_await expect_usable(world);
}

SCENARIO(a_lane_that_a_leaver_never_opened_is_closed) {
  if (world.rank() == 0) co_return;
  const error e = co_await outcome_of(world.lane(1).barrier({.timeout = forever}));
  EXPECT_ERROR(e, errc::closed, "has left");
}

SCENARIO(a_lane_outlives_its_dropped_parent_but_not_a_closed_one) {
  const communicator orphan = world.lane(1).lane(1);
  co_await expect_usable(orphan);

  const communicator parent = world.lane(2);
  const communicator child = parent.lane(1);
  co_await parent.close();
  const error e = co_await outcome_of(child.barrier());
  EXPECT_ERROR(e, errc::closed, "has been closed");
}

}  // namespace
}  // namespace convene::test
