// Shrinks that are too particular for the seeded simulations to come upon.

#include <catch2/catch_test_macros.hpp>

#include "mesh/network.hpp"

namespace convene::test {
namespace {

TEST_CASE("deaths in one round after another never cost the last rank its quorum") {
  constexpr int self = 7;
  mesh::link_state links{.linked = 0xFF, .gone = {}, .suspects = {}};
  mesh::consensus votes(self, 8);
  votes.begin({0, 1, 2, 3, 4, 5, 6, 7}, true, 0, false, links);
  for (const unsigned alive : {0xF0U, 0xC0U, 0x80U}) {
    links = {.linked = alive, .gone = 0xFF & ~alive, .suspects = {}};
    for (int peer = 0; peer < self; ++peer) {
      if (links.linked[static_cast<std::size_t>(peer)]) REQUIRE(votes.receive(peer, votes.own()));
    }
    REQUIRE(votes.advance(links));
  }
  while (votes.advance(links)) continue;
  CHECK((votes.own().decided && votes.own().proposal == 0x80));
}

/// Rank 1 has been left out for its link to rank 0, and still has one to rank 2.
struct after_a_lost_link {
  after_a_lost_link() {
    net.drop_link(0, 1, core::connection_reset);
    net.drop_link(1, 0, core::connection_reset);
    const std::vector<error> failures = shrink({world(0), world(1), world(2)});
    REQUIRE((!failures[0] && failures[1] == errc::peer_lost && !failures[2]));
  }

  mesh::context* world(int rank) { return &net.protocol_of(rank).world(); }

  /// Each rank shrinks its context, unless that is null. Returns the failures.
  std::vector<error> shrink(const std::array<mesh::context*, 3>& contexts) {
    std::array<mesh::operation, 3> calls;
    std::array<mesh::context*, 3> formed{};
    for (std::size_t i = 0; i < 3; ++i) {
      if (contexts[i] != nullptr)
        formed[i] = &at(i).votes.begin_shrink(calls[i], *contexts[i], true);
    }
    while (net.serve_all_links(0) || net.serve_all_links(1) || net.serve_all_links(2)) continue;
    std::vector<error> failures;
    for (std::size_t i = 0; i < 3; ++i) {
      at(i).operations.fail(calls[i], error(errc::timed_out));
      while (at(i).operations.has_runnable()) at(i).operations.take_runnable();
      if (failures.emplace_back(calls[i].failure)) at(i).votes.pause(*formed[i]);
    }
    while (net.serve_all_links(0) || net.serve_all_links(1) || net.serve_all_links(2)) continue;
    return failures;
  }

  mesh::protocol& at(std::size_t rank) { return net.protocol_of(static_cast<int>(rank)); }

  dice d{1};
  network net{d, 3, mesh::limits::for_size(3)};
};

TEST_CASE_METHOD(after_a_lost_link, "a rank that was left out holds up no later shrink") {
  const std::vector<error> failures = shrink({world(0), nullptr, world(2)});
  CHECK((!failures[0] && !failures[2]));
}

TEST_CASE_METHOD(after_a_lost_link, "a later shrink does not name that rank among the late") {
  mesh::operation call;
  net.protocol_of(2).votes.begin_shrink(call, *world(2), true);
  CHECK(net.protocol_of(2).operations.awaited(call) == std::vector{0});
  net.protocol_of(2).operations.fail(call, error(errc::timed_out));
}

TEST_CASE("a rank that shrinks because another does passes on the other's reason") {
  dice d(1);
  network net(d, 4, mesh::limits::for_size(4));
  net.drop_link(0, 3, core::process_ended);
  std::array<mesh::operation, 2> calls;
  for (int rank = 0; rank < 2; ++rank) {
    net.protocol_of(rank).votes.begin_shrink(calls[static_cast<std::size_t>(rank)],
                                             net.protocol_of(rank).world(), true);
    while (net.write(rank, rank + 1) || net.read(rank + 1, rank)) continue;
  }
  const mesh::context& world = net.protocol_of(2).world();
  CHECK(world.ends_watches());
  CHECK(world.why_watches_end().message() == "rank 3 was lost: its process ended");
  for (int rank = 0; rank < 2; ++rank)
    net.protocol_of(rank).operations.fail(calls[static_cast<std::size_t>(rank)],
                                          error(errc::closed));
}

TEST_CASE("a rank that learns of the retry's group before the timeout gets that group") {
  dice d(1);
  network net(d, 3, mesh::limits::for_size(3));
  const auto settle = [&] {
    while (net.serve_all_links(0) || net.serve_all_links(1) || net.serve_all_links(2)) continue;
  };
  const auto begin = [&](int rank, mesh::operation& call) {
    mesh::context* const formed =
        &net.protocol_of(rank).votes.begin_shrink(call, net.protocol_of(rank).world(), true);
    settle();
    return formed;
  };
  const auto time_out = [&](int rank, mesh::operation& call, mesh::context* formed) {
    net.protocol_of(rank).operations.fail(call, error(errc::timed_out));
    while (net.protocol_of(rank).operations.has_runnable())
      net.protocol_of(rank).operations.take_runnable();
    net.protocol_of(rank).votes.pause(*formed);
    settle();
  };
  std::array<mesh::operation, 3> first;
  std::array<mesh::operation, 2> second;
  mesh::context* const impatient = begin(0, first[0]);
  const mesh::context* const uninformed = begin(1, first[1]);
  net.block(0, 1);
  time_out(0, first[0], impatient);
  mesh::context* const late = begin(2, first[2]);
  REQUIRE(first[2].failure == errc::timed_out);
  time_out(2, first[2], late);

  const std::array<const mesh::context*, 3> groups{begin(0, second[0]), begin(2, second[1]),
                                                   uninformed};
  for (const mesh::context* group : groups) {
    CHECK((!group->voting && group->ranks->size() == 3));
    CHECK(group->agreed_id == groups[0]->agreed_id);
  }
  CHECK((!first[1].failure && !second[0].failure && !second[1].failure));
  for (int rank = 0; rank < 3; ++rank) {
    while (net.protocol_of(rank).operations.has_runnable())
      net.protocol_of(rank).operations.take_runnable();
  }
}

TEST_CASE("a rank that is left out of one shrink does not wait in a second") {
  dice d(1);
  network net(d, 3, mesh::limits::for_size(3));
  mesh::protocol& protocol = net.protocol_of(1);
  net.drop_link(1, 0, core::host_silent);
  mesh::operation first;
  mesh::operation second;
  mesh::context& excluded = protocol.votes.begin_shrink(first, protocol.world(), true);
  protocol.votes.begin_shrink(second, protocol.world(), true);
  excluded.voting->failure = error(errc::no_quorum);
  protocol.operations.fail(first, error(errc::no_quorum));
  protocol.votes.pause(excluded);
  CHECK(second.failure == errc::no_quorum);
}

TEST_CASE_METHOD(after_a_lost_link, "a rank that was left out cannot go on from a lane either") {
  net.protocol_of(2).contexts.leave(net.protocol_of(2).contexts.open(*world(2), {.number = 1}));
  net.kill(2);
  CHECK(shrink({nullptr, &net.protocol_of(1).contexts.open(*world(1), {.number = 1}),
                nullptr})[1] == errc::peer_lost);
}

}  // namespace
}  // namespace convene::test
