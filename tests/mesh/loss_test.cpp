// Which rank is named when ranks close their links after a death, with their last frames unsent.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <fmt/format.h>

#include "mesh/network.hpp"
#include "support/oracle.hpp"

namespace convene::test {
namespace {

using Catch::Matchers::ContainsSubstring;

constexpr mesh::limits roomy{.bytes = 4096, .quota = 1000};

/// Each rank waits in a collective. Once that fails, it may abort, and then leaves and closes.
/// Returns each rank's failure.
std::vector<error> exit_after_a_death(dice& d, int size, int victim) {
  network net(d, size, roomy);
  std::vector<mesh::operation> calls(static_cast<std::size_t>(size));
  const auto call_of = [&](int rank) -> auto& { return calls[static_cast<std::size_t>(rank)]; };
  for (int rank = 0; rank < size; ++rank) {
    mesh::protocol& own = net.protocol_of(rank);
    if (rank != victim) own.operations.begin_collective(call_of(rank), own.world(), {});
  }
  net.kill(victim);
  std::set<int> left;
  const auto advance = [&](int rank) {
    mesh::protocol& own = net.protocol_of(rank);
    if (!call_of(rank).failure) return false;
    if (left.insert(rank).second) {
      if (d.one_in(3)) own.failures.abort(own.world(), error(errc::aborted));
      own.contexts.leave(own.world());
    } else {
      net.close_links(rank);
    }
    return true;
  };
  run_until_quiet(
      d, size, [](std::size_t) {}, [&](int rank) { return net.act(rank, advance); },
      [&] { return net.step_all(advance); });
  std::vector<error> failures;
  for (int rank = 0; rank < size; ++rank) {
    if (rank != victim) failures.push_back(call_of(rank).failure);
  }
  return failures;
}

TEST_CASE("ranks that exit one after another all name the rank that died", "[seeded]") {
  long named_on_closing = 0;
  for (std::uint64_t seed = 0; seed < 4 * seeds_to_run(); ++seed) {
    CAPTURE(seed);
    dice d(seed);
    const int size = 3 + d.rank(6);
    const int victim = d.rank(size);
    for (const error& failure : exit_after_a_death(d, size, victim)) {
      const std::string message(failure.message());
      REQUIRE_THAT(message, ContainsSubstring(fmt::format("rank {} was lost", victim)));
      if (failure != errc::aborted)
        REQUIRE(std::ranges::equal(failure.ranks(), std::array{victim}));
      named_on_closing += message.ends_with("said so as it closed its links") ? 1 : 0;
    }
  }
  CHECK(named_on_closing > 0);
}

struct four_ranks {
  /// Opens a group of `peers` on rank 0.
  mesh::context& split(std::vector<int> peers) {
    mesh::context& group = own.contexts.open(own.world(), {.kind = mesh::context_kind::split});
    own.contexts.narrow(group, std::move(peers));
    return group;
  }

  dice d{0};
  network net{d, 4, roomy};
  mesh::protocol& own = net.protocol_of(0);
};

TEST_CASE_METHOD(four_ranks, "a death that is named on closing proves nothing to other groups") {
  const mesh::context& with_the_leaver = split({0, 1});
  const mesh::context& with_the_dead = split({0, 2});
  own.disconnected(1, core::links_closed(2));
  own.sweeps.finish_all();
  CHECK(own.world().health.lost().message() ==
        "rank 2 was lost: rank 1 said so as it closed its links");
  CHECK(with_the_leaver.health.lost().message() == "rank 1 was lost: it has closed its links");
  CHECK_FALSE(with_the_dead.health.lost());
  CHECK_FALSE(own.losses.is_gone(2));  // A quorum must still count it.
}

TEST_CASE_METHOD(four_ranks, "a lane that is opened after several losses names the first") {
  own.disconnected(1, core::links_closed(3));
  own.disconnected(2, core::process_ended);
  const mesh::context& lane = own.contexts.open(own.world(), {.number = 1});
  CHECK(std::ranges::equal(lane.health.lost().ranks(), std::array{3}));
}

TEST_CASE_METHOD(four_ranks, "a collective that no sweep has reached names the first loss") {
  mesh::context* lane = nullptr;
  for (std::uint64_t number = 0; number < 600; ++number)
    lane = &own.contexts.open(own.world(), {.number = number});
  mesh::operation op;
  own.operations.begin_collective(op, *lane, {});
  own.disconnected(1, core::links_closed(3));
  REQUIRE_FALSE(op.failure);
  own.sends.send(op, op.own, 1, {});
  CHECK(std::ranges::equal(op.failure.ranks(), std::array{3}));
}

TEST_CASE_METHOD(four_ranks, "a rank that names an impossible death on closing is itself named") {
  own.disconnected(1, core::links_closed(GENERATE(-2, 0, 1, 4)));
  own.sweeps.finish_all();
  CHECK(own.world().health.lost().message() == "rank 1 was lost: it has closed its links");
}

TEST_CASE_METHOD(four_ranks,
                 "a rank names the death in its newest group, whichever it leaves last") {
  own.disconnected(3, core::process_ended);
  std::array contexts{&own.world(), &split({0, 1, 2})};
  own.disconnected(2, core::process_ended);
  CHECK(own.losses.cause_of_leaving() == core::no_peer);
  if (GENERATE(false, true)) std::ranges::reverse(contexts);
  for (mesh::context* ctx : contexts) own.contexts.leave(*ctx);
  CHECK(own.losses.cause_of_leaving() == 2);
}

}  // namespace
}  // namespace convene::test
