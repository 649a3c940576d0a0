#include "mesh/protocol.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "mesh/simulation.hpp"
#include "mesh/wire.hpp"
#include "support/oracle.hpp"

namespace convene::test {
namespace {

using detail::op_kind;
using mesh::envelope;
using mesh::frame_type;
namespace frames = mesh::frames;

/// Rank 0 of 2, whose frames the test reads and writes itself.
struct lone_rank {
  static constexpr std::size_t max_credit = 4096;
  static constexpr std::size_t max_payload = 1024;
  static constexpr std::size_t quota = 128;

  lone_rank() {
    protocol.peers.set_link(0, max_payload, nullptr);
    protocol.peers.set_link(1, max_payload, nullptr);
  }

  bool receive(const mesh::header& head, const void* payload = nullptr) {
    return protocol.received(1, std::bit_cast<link::frame_head>(head),
                             static_cast<const std::byte*>(payload));
  }

  /// Rank 1 says that the world's first collective has failed.
  bool receive_failure(const error& cause, bool is_loss) {
    const std::string payload = core::encoded(cause);
    return receive({frames::failed{.count = 1, .is_loss = is_loss}, payload.size()},
                   payload.data());
  }

  std::vector<mesh::header> sent(std::size_t most = SIZE_MAX) {
    std::vector<mesh::header> heads;
    std::array<link::frame, 1> frame;
    while (heads.size() < most && protocol.outgoing(1, frame, 1) == 1) {
      std::memcpy(static_cast<void*>(&heads.emplace_back()), frame[0].head.data(),
                  sizeof(mesh::header));
      protocol.written(1, frame[0].size());
    }
    return heads;
  }

  core::pool pool;
  mesh::protocol protocol{0, 2, {.bytes = max_credit, .quota = quota}, pool};
  mesh::context& world = protocol.world();
};

constexpr mesh::signature a_send{.kind = op_kind::send};

TEST_CASE_METHOD(lone_rank, "a one-step receive awaits a rank that has started and sent nothing") {
  struct ignoring_receive final : mesh::one_step_receive {
    void consume(std::span<const std::byte*> /*payloads*/) override {}
  } all_at_once;
  mesh::operation op;
  op.sent_ahead = true;
  protocol.operations.begin_collective(op, world, {});
  REQUIRE(protocol.one_steps.start(op, all_at_once));
  REQUIRE(receive({frame_type::check, envelope{}}));
  CHECK(protocol.operations.awaited(op) == std::vector{1});
}

TEST_CASE("the mesh keeps its promises in seeded simulations", "[seeded]") {
  const fault injected = GENERATE(fault::none, fault::cancellation, fault::mismatch, fault::death,
                                  fault::abort, fault::early_leave, fault::overflow);
  coverage seen;
  for (std::uint64_t seed = 0; seed < seeds_to_run(); ++seed) {
    CAPTURE(injected, seed);
    REQUIRE_NOTHROW(simulate_traffic(seed, {injected}, seen));
  }
  CHECK(seen.successes > 0);
  CHECK(seen.direct_reads > 0);
  CHECK(seen.rts_sent > 0);
  CHECK(seen.remote_reads > 0);
  CHECK(seen.sweeps > 0);
  CHECK(seen.scattered_buffers > 0);
  CHECK(seen.fast_sends > 0);
  CHECK(seen.fast_receives > 0);
  CHECK(seen.fast_collectives > 0);
  CHECK(seen.fast_paths_left > 0);
  CHECK(seen.one_steps_done > 0);
  CHECK(seen.one_steps_declined > 0);
  CHECK(seen.notices_released > 0);
  CHECK((seen.failures > 0) == (injected != fault::none));
  // A rank that leaves early cancels its sends to itself.
  CHECK((seen.sends_cancelled_late > 0) ==
        (injected == fault::cancellation || injected == fault::early_leave));
}

TEST_CASE("the survivors of a shrink agree in seeded simulations", "[seeded]") {
  const fault injected =
      GENERATE(fault::cancellation, fault::death, fault::abort, fault::early_leave);
  coverage seen;
  for (std::uint64_t seed = 0; seed < seeds_to_run(); ++seed) {
    CAPTURE(injected, seed);
    REQUIRE_NOTHROW(simulate_shrinking(seed, {injected}, seen));
  }
  CHECK(seen.successes > 0);
  CHECK((seen.failures > 0) == (injected == fault::cancellation));
  CHECK((seen.shrinks_with_a_dead_member > 0) ==
        (injected == fault::death || injected == fault::cancellation));
  CHECK((seen.shrinks_continued > 0) == (injected == fault::cancellation));
  CHECK((seen.shrinks_cancelled_late > 0) == (injected == fault::cancellation));
}

TEST_CASE("one succession of groups keeps the healthy ranks, whichever links fail",
          "[seeded][partitions]") {
  const outage kind = GENERATE(outage::blip, outage::lasting, outage::anything, outage::evictions);
  partition_coverage seen;
  // A death at just the wrong moment of a partition comes once in a few thousand seeds.
  const std::uint64_t seeds = (kind >= outage::anything ? 6 : 2) * seeds_to_run();
  for (std::uint64_t seed = 0; seed < seeds; ++seed) {
    CAPTURE(kind, seed);
    REQUIRE_NOTHROW(simulate_partition(seed, kind, seen));
  }
  CHECK(seen.groups > 0);
  CHECK(seen.without_quorum > 0);
  CHECK(seen.left_out > 0);
  CHECK((seen.evicted > 0) == (kind == outage::evictions));
}

TEST_CASE("no two survivors get different answers from agree", "[seeded][agreeing]") {
  const fault injected = GENERATE(fault::none, fault::cancellation, fault::death, fault::cut,
                                  fault::eviction, fault::abort, fault::early_leave);
  coverage seen;
  for (std::uint64_t seed = 0; seed < seeds_to_run(); ++seed) {
    CAPTURE(injected, seed);
    REQUIRE_NOTHROW(simulate_agreeing(seed, {injected}, seen));
  }
  CHECK(seen.agreed_true > 0);
  CHECK(seen.agreed_false > 0);
  CHECK((seen.failures > 0) == (injected != fault::none));
}

TEST_CASE("agree gives one answer whichever step its fault comes before", "[seeded][agreeing]") {
  const fault injected = GENERATE(fault::cancellation, fault::death, fault::cut, fault::eviction);
  coverage seen;
  for (std::uint64_t seed = 0, runs = 0; runs < 3 * seeds_to_run(); ++seed) {
    const std::size_t steps = simulate_agreeing(seed, {injected, SIZE_MAX}, seen);
    for (std::size_t step = 0; steps <= 600 && step <= steps; ++step, ++runs) {
      CAPTURE(injected, seed, step);
      REQUIRE_NOTHROW(simulate_agreeing(seed, {injected, step}, seen));
    }
  }
  CHECK(seen.agreed_after_a_fault > 0);
}

TEST_CASE("a lagging sweep of an aborted context keeps its messages in order") {
  coverage seen;
  CHECK_NOTHROW(simulate_traffic(3574, {fault::abort}, seen));
}

TEST_CASE("a rank passes on a failed shrink that comes just after its own cancellation") {
  coverage seen;
  CHECK_NOTHROW(simulate_shrinking(9108, {fault::cancellation}, seen));
}

TEST_CASE("a run keeps its promises whichever step its fault comes before", "[seeded]") {
  const auto simulate = GENERATE(&simulate_traffic, &simulate_shrinking);
  const fault injected = GENERATE(fault::cancellation, fault::mismatch, fault::death);
  if (simulate == &simulate_shrinking && injected == fault::mismatch) return;
  coverage seen;
  for (std::uint64_t seed = 0, runs = 0; runs < seeds_to_run(); ++seed) {
    const std::size_t steps = simulate(seed, {injected, SIZE_MAX}, seen);
    // A run is repeated once for each of its steps, so short ones give more variety.
    for (std::size_t step = 0; steps <= 300 && step <= steps; ++step, ++runs) {
      CAPTURE(injected, seed, step);
      REQUIRE_NOTHROW(simulate(seed, {injected, step}, seen));
    }
  }
  CHECK(seen.failures + seen.shrinks_with_a_dead_member > 0);
}

TEST_CASE_METHOD(lone_rank, "a small message overtakes a large one") {
  const bytes large(100 * max_payload);
  std::array<mesh::operation, 2> sends;
  protocol.operations.begin_point_to_point(sends[0], world, a_send, 1, 0);
  protocol.sends.send(sends[0], sends[0].own, 1, large);
  REQUIRE(receive(frames::cts{sent().at(0).fields.rts_id}));
  REQUIRE(sent(3).back().type == frame_type::data);

  protocol.operations.begin_point_to_point(sends[1], world, a_send, 1, 1);
  protocol.sends.send(sends[1], sends[1].own, 1, std::span(large).first(8));
  const auto rest = sent();
  CHECK(rest.front().type == frame_type::eager);
  CHECK(rest.size() == 98);
}

TEST_CASE_METHOD(lone_rank, "a consumer is given only whole elements") {
  struct recorder final : mesh::consumer {
    bool consume(const mesh::request& receive, std::span<const std::byte> part) override {
      parts.emplace_back(receive.buffer.offset(), part.size());
      return true;
    }
    std::vector<std::pair<std::size_t, std::size_t>> parts;
  } sink;
  bytes target(52);
  const std::uint64_t size = target.size();
  mesh::operation op;
  protocol.operations.begin_point_to_point(op, world, a_send, 1, 0);
  protocol.matching.receive(op, op.own, 1, target, &sink);
  REQUIRE(receive({frame_type::rts, envelope{.rts_id = 1, .sig = a_send}, 8}, &size));
  const bytes ones(16, std::byte{1});
  for (const std::size_t length : {16U, 8U, 16U, 8U, 4U})
    REQUIRE(receive({frames::data{1}, length}, ones.data()));
  CHECK(sink.parts == decltype(sink.parts){{0, 16}, {48, 4}});
  CHECK(std::ranges::count(target, std::byte{1}) == 32);
  CHECK(op.own.done());
}

TEST_CASE_METHOD(lone_rank, "cancellations that a peer has not read become one frame") {
  for (int i = 0; i < 1000; ++i) {
    mesh::operation op;
    protocol.operations.begin_collective(op, world, {});
    protocol.sends.send_check(op);
    protocol.queries.query(op, 1);
    protocol.operations.fail(op, error(errc::cancelled));
  }
  const auto heads = sent();
  REQUIRE(heads.size() == 1);
  CHECK(heads[0].type == frame_type::failed);
  CHECK(heads[0].as<frames::failed>().count == 1000);
}

TEST_CASE_METHOD(lone_rank, "very many operations fail a slice at a time") {
  const bool collectives = GENERATE(false, true);
  std::vector<mesh::operation> waiting(10000);
  for (mesh::operation& op : waiting) {
    if (collectives) {
      protocol.operations.begin_collective(op, world, {});
    } else {
      protocol.operations.begin_point_to_point(op, world, {.kind = op_kind::recv}, 1, 0);
      protocol.matching.receive(op, op.own, 1, {});
    }
  }
  const auto failed = [&] {
    return std::ranges::count_if(waiting, [](const auto& op) { return !!op.failure; });
  };
  GENERATE(false, true) ? protocol.failures.abort(world, error(errc::aborted))
                        : protocol.disconnected(1, core::process_ended);
  for (std::ptrdiff_t before = 0; before < std::ssize(waiting); protocol.sweeps.sweep()) {
    const std::ptrdiff_t now = failed();
    REQUIRE(now - std::exchange(before, now) <= 2L * mesh::limits().slice);
    REQUIRE((protocol.sweeps.is_behind() || now == std::ssize(waiting)));
  }
}

TEST_CASE_METHOD(lone_rank, "no send takes the place of one that an abort has ended") {
  std::vector<mesh::operation> sends(600);
  for (mesh::operation& op : sends) {
    protocol.operations.begin_point_to_point(op, world, a_send, 1, 0);
    protocol.sends.send(op, op.own, 1, {});
  }
  protocol.failures.abort(world, error(errc::aborted));
  REQUIRE(protocol.sweeps.is_behind());
  const auto heads = sent();
  const auto broken_frame = std::ranges::find(heads, frame_type::broken, &mesh::header::type);
  CHECK(broken_frame - heads.begin() == std::ssize(sends));
  while (protocol.sweeps.is_behind()) protocol.sweeps.sweep();
}

TEST_CASE_METHOD(lone_rank, "a lane that is opened before a sweep reaches it knows who has left") {
  mesh::protocol three{0, 3, {.bytes = max_credit, .quota = 1000, .slice = 1}, pool};
  for (int peer = 0; peer < 3; ++peer) three.peers.set_link(peer, max_payload, nullptr);
  const auto receive_from = [&](int peer, const mesh::header& head) {
    REQUIRE(three.received(peer, std::bit_cast<link::frame_head>(head), nullptr));
  };
  for (std::uint64_t id = 1; id <= 20; ++id)
    receive_from(2, frames::open{.context_id = id, .number = id});
  receive_from(1, frames::leave{});
  three.disconnected(1, core::links_closed());
  const mesh::context& late = three.contexts.open(three.world(), {.number = 20});
  CHECK_FALSE(late.health.lost());
  CHECK(late.health.member_left() == errc::closed);
}

TEST_CASE_METHOD(lone_rank, "a peer that overdraws its credit is rejected") {
  const bytes payload(max_payload);
  const mesh::header head(frame_type::eager, envelope{.sig = a_send}, max_payload);
  for (std::size_t i = 0; i < max_credit / mesh::credit_for(max_payload); ++i)
    REQUIRE(receive(head, payload.data()));
  CHECK_FALSE(receive(head, payload.data()));
}

TEST_CASE_METHOD(lone_rank, "past the quota, the lane that holds most breaks") {
  const std::array lanes{&protocol.contexts.open(world, {.number = 1}),
                         &protocol.contexts.open(world, {.number = 2})};
  for (std::uint64_t id = 1; id <= 2; ++id)
    REQUIRE(receive(frames::open{.context_id = id, .number = id}));
  const std::uint64_t size = 5000;
  for (std::uint64_t rts_id = 1; rts_id <= quota + 1; ++rts_id) {
    CHECK_FALSE(lanes[1]->health.broken());
    REQUIRE(receive({frame_type::rts, envelope{rts_id % 3 == 0 ? 1U : 2U, 0, rts_id, a_send}, 8},
                    &size));
  }
  CHECK(lanes[1]->health.broken() == errc::limit_exceeded);
  CHECK_FALSE(lanes[0]->health.broken());
  CHECK_FALSE(world.health.broken());
  CHECK(sent().back().type == frame_type::broken);
}

TEST_CASE_METHOD(lone_rank, "lanes that only one side opens are bounded, and break their parent") {
  const bool here = GENERATE(false, true);
  for (std::uint64_t id = 1; id < 1000; ++id) {
    if (here) protocol.contexts.leave(protocol.contexts.open(world, {.number = id}));
    if (!here) REQUIRE(receive(frames::open{.context_id = id, .number = id}));
    REQUIRE(protocol.held_entries() < 3 * quota);
  }
  CHECK(world.health.broken() == errc::limit_exceeded);
  CHECK(sent().size() < 3 * quota);
}

TEST_CASE_METHOD(lone_rank, "a message for the last collective of all goes with its context") {
  REQUIRE(receive({frame_type::eager, envelope{.sequence = mesh::endless}}));
  protocol.contexts.leave(world);
  protocol.disconnected(1, core::process_ended);
  CHECK(protocol.held_entries() == 0);
}

TEST_CASE_METHOD(lone_rank, "lanes that the quota cannot free are left in linear time") {
  std::vector<mesh::context*> lanes;
  while (lanes.size() < 100000)
    lanes.push_back(&protocol.contexts.open(world, {.number = lanes.size()}));
  protocol.contexts.leave(world);
  for (mesh::context* lane : lanes) protocol.contexts.leave(*lane);
  protocol.disconnected(1, core::process_ended);
  while (protocol.sweeps.is_behind()) protocol.sweeps.sweep();
  CHECK(protocol.held_entries() == 0);
}

TEST_CASE_METHOD(lone_rank, "cancelled sends to a peer that never reads are bounded") {
  for (int i = 0; i < 1000; ++i) {
    mesh::operation op;
    protocol.operations.begin_point_to_point(op, world, a_send, 1, 0);
    protocol.sends.send(op, op.own, 1, {});
    protocol.operations.fail(op, error(errc::cancelled));
  }
  CHECK(world.health.broken() == errc::limit_exceeded);
  CHECK(sent().size() < 2 * quota);
}

TEST_CASE_METHOD(lone_rank, "one frame aborts a context and all the lanes beneath it") {
  for (std::uint64_t id = 0; id < 10; ++id)
    protocol.contexts.open(protocol.contexts.open(world, {.number = id}), {});
  sent();
  protocol.failures.abort(world, error(errc::aborted));
  CHECK(sent().size() == 1);
}

TEST_CASE_METHOD(lone_rank, "a rank that ends a lane passes on the loss that it knows of") {
  mesh::context& lane = protocol.contexts.open(world, {.number = 1});
  const bool is_reported = GENERATE(false, true);
  if (is_reported) {
    mesh::operation op;
    protocol.operations.begin_collective(op, world, {});
    REQUIRE(receive_failure(error(errc::peer_lost, "rank 1 was lost: its process ended"), true));
    REQUIRE(op.failure == errc::peer_lost);
  } else {
    protocol.disconnected(1, core::process_ended);
  }
  sent();

  SECTION("by aborting it") {
    protocol.failures.abort(lane, error(errc::aborted, "aborted by rank 0", {0}));
    CHECK(lane.health.aborted() == errc::aborted);
    CHECK(lane.health.aborted().message() ==
          "aborted by rank 0, after rank 1 was lost: its process ended");
    CHECK(std::ranges::equal(lane.health.aborted().ranks(), std::array{0}));
  }
  if (!is_reported) return;  // There is no peer left to notify.
  SECTION("by leaving it") {
    protocol.contexts.leave(lane);
    const auto heads = sent();
    REQUIRE(heads.size() == 2);
    CHECK((heads[0].type == frame_type::failed && heads[0].as<frames::failed>().is_loss));
    CHECK(heads[1].type == frame_type::leave);
  }
}

TEST_CASE_METHOD(lone_rank, "another group's loss is not taken for this one's") {
  const error foreign(errc::peer_lost, "rank 5 was lost: its process ended", {5});
  mesh::context& used = protocol.contexts.open(world, {.number = 1});
  mesh::operation op;
  SECTION("when a plan ends with it") {
    protocol.operations.begin_collective(op, used, {});
    protocol.failures.abort(used, foreign);
  }
  SECTION("when an operation fails with it here") {
    protocol.operations.begin_collective(op, used, {});
    protocol.operations.fail(op, foreign);
    const mesh::header last = sent().back();
    CHECK((last.type == frame_type::failed && !last.as<frames::failed>().is_loss));
  }
  SECTION("when one has on another rank") {
    protocol.operations.begin_collective(op, world, {});
    REQUIRE(receive_failure(foreign, false));
  }
  REQUIRE(op.failure == errc::peer_lost);

  mesh::context& next = protocol.contexts.open(world, {.number = 2});
  protocol.failures.abort(next, error(errc::aborted, "aborted by rank 0", {0}));
  CHECK(next.health.aborted().message() == "aborted by rank 0");
}

TEST_CASE_METHOD(lone_rank, "status frames for a peer that queries and never reads are bounded") {
  mesh::operation op;
  protocol.operations.begin_collective(op, world, {});
  for (int i = 0; i < 1000; ++i) REQUIRE(receive({frame_type::status_query, envelope{}}));
  CHECK(sent().size() < 2 * quota);
  protocol.operations.fail(op, error(errc::cancelled));
}

TEST_CASE_METHOD(lone_rank, "a rank that another has counted out of a shrink says so") {
  mesh::operation op;
  protocol.votes.begin_shrink(op, world, true);
  const auto kind = static_cast<std::uint8_t>(mesh::context_kind::shrink);
  mesh::vote only_itself;
  only_itself.proposal = 0b10;
  only_itself.decided = true;
  REQUIRE(receive(frames::open{.context_id = 1, .kind = kind}));
  const std::string payload = encode(only_itself, 2);
  REQUIRE(receive({frames::vote{1}, payload.size()}, payload.data()));
  CHECK(op.failure == errc::peer_lost);
}

TEST_CASE_METHOD(lone_rank, "malformed frames are rejected") {
  const bytes junk(16, std::byte{0xFF});
  CHECK_FALSE(receive({std::bit_cast<frame_type>(std::uint8_t{200}), envelope{}}));
  CHECK_FALSE(receive({frame_type::rts, envelope{.rts_id = 1}, 3}, junk.data()));
  CHECK_FALSE(receive({frames::failed{}, 16}, junk.data()));
  CHECK_FALSE(receive(frames::credit{1}));
  for (const std::uint64_t peer : {0U, 1U, 2U}) CHECK_FALSE(receive(frames::unreachable{peer}));
  CHECK_FALSE(receive({frame_type::check, envelope{.sig = a_send}}));
  CHECK_FALSE(receive({frame_type::check, envelope{.context_id = 1}}));
  CHECK_FALSE(receive(frames::leave{.context_id = 1}));
  CHECK_FALSE(receive(frames::open{.context_id = 0}));
  CHECK_FALSE(receive(frames::open{.context_id = 1, .kind = 4}));
  CHECK_FALSE(receive(frames::evicted{.peer = 2}));
  CHECK_FALSE(receive(frames::open{.context_id = 1, .parent_id = 1}));
  CHECK_FALSE(receive({frames::vote{}, 16}, junk.data()));

  SECTION("lanes nested without end") {
    std::uint64_t id = 1;
    while (id < 100 && receive(frames::open{.context_id = id, .parent_id = id - 1})) ++id;
    CHECK(id <= mesh::context::max_depth + 2);
  }

  SECTION("data past the end of its receive") {
    bytes target(8);
    const std::uint64_t size = target.size();
    mesh::operation op;
    protocol.operations.begin_point_to_point(op, world, a_send, 1, 0);
    protocol.matching.receive(op, op.own, 1, target);
    REQUIRE(receive({frame_type::rts, envelope{.rts_id = 1, .sig = a_send}, 8}, &size));
    const mesh::header too_long(frames::data{1}, 16);
    CHECK(protocol.receive_buffer(1, std::bit_cast<link::frame_head>(too_long)) == nullptr);
    CHECK_FALSE(receive(too_long, junk.data()));
    CHECK(target == bytes(8));
  }
}

TEST_CASE_METHOD(lone_rank, "a status query is answered only once its collective has started") {
  REQUIRE(receive({frame_type::status_query, envelope{}}));
  CHECK(sent().empty());
  mesh::operation op;
  protocol.operations.begin_collective(op, world, {});
  const auto heads = sent();
  REQUIRE(heads.size() == 1);
  CHECK(heads[0].type == frame_type::status);
  CHECK(heads[0].as<frames::status>().started == 1);
}

TEST_CASE_METHOD(lone_rank, "nothing is queued for a rank that has left") {
  REQUIRE(receive(frames::leave{.started = 1}));
  protocol.disconnected(1, core::process_ended);
  mesh::operation op;
  protocol.operations.begin_collective(op, world, {});
  protocol.sends.send_check(op);
  protocol.sends.send(op, op.own, 1, {});
  CHECK_FALSE(protocol.peers.has_output());
  protocol.operations.fail(op, error(errc::cancelled));
}

TEST_CASE("failed ranges keep the first cause and merge equal ones") {
  mesh::quota_account account;
  mesh::failed_ranges ranges;
  ranges.add(2, 4, error(errc::cancelled), account);
  ranges.add(4, 6, error(errc::cancelled), account);
  CHECK(ranges.size() == 1);
  ranges.add(1, 8, error(errc::timed_out), account);
  for (std::uint64_t sequence = 0; sequence < 9; ++sequence) {
    CAPTURE(sequence);
    const error cause = ranges.take(sequence);
    CHECK((cause == errc::cancelled) == (sequence >= 2 && sequence < 6));
    CHECK(static_cast<bool>(cause) == (sequence >= 1 && sequence < 8));
  }
  CHECK(ranges.size() == 0);
  CHECK(account.get() == 0);
}

TEST_CASE_METHOD(lone_rank, "adjacent failed frames merge only if they agree about a loss") {
  const std::string cause = core::encoded(error(errc::peer_lost));
  protocol.peers.send_control(1, frames::failed{world.id, 0, 1, false}, cause);
  protocol.peers.send_control(1, frames::failed{world.id, 1, 1, true}, cause);
  protocol.peers.send_control(1, frames::failed{world.id, 2, 1, true}, cause);
  const auto all = sent();
  REQUIRE(all.size() == 2);
  CHECK_FALSE(all[0].as<frames::failed>().is_loss);
  CHECK((all[1].as<frames::failed>().is_loss && all[1].as<frames::failed>().count == 2));
}

TEST_CASE_METHOD(lone_rank, "a stream whose open cannot be sent takes no id") {
  mesh::context& broken = protocol.contexts.open(world, {});
  protocol.failures.abort(broken, error(errc::aborted));
  CHECK(protocol.streams.open(broken, 1, {}).ended == errc::aborted);
  protocol.streams.open(world, 1, {});
  CHECK(sent().back().as<frames::stream_open>().id == 1);
}

TEST_CASE_METHOD(lone_rank, "a rank does not accept a substream that it has opened itself") {
  mesh::stream& parent = protocol.streams.open(world, 1, {});
  protocol.streams.open_substream(parent);
  CHECK(protocol.streams.accept_substream(parent) == nullptr);
}

TEST_CASE_METHOD(lone_rank, "closing a stream ends the substreams that were opened on it") {
  mesh::stream& parent = protocol.streams.open(world, 1, {});
  const mesh::stream& substream = protocol.streams.open_substream(parent);
  protocol.streams.close(parent, {});
  CHECK(substream.ended == errc::closed);
}

TEST_CASE_METHOD(lone_rank, "a finished stream fails with its context only if it loses a message") {
  const bool is_read = GENERATE(false, true);
  mesh::stream& s = protocol.streams.open(world, 1, {});
  REQUIRE(receive(frames::stream_inline{s.key}));
  REQUIRE(receive(frames::stream_close{s.key}));
  if (is_read) protocol.inlines.pop(s);
  protocol.failures.abort(world, error(errc::aborted));
  CHECK(s.finished == is_read);
  CHECK(s.ended == (is_read ? errc::closed : errc::aborted));
}

TEST_CASE_METHOD(lone_rank, "a context that is narrowed forgets the streams of those left out") {
  constexpr auto split = mesh::context_kind::split;
  constexpr auto substream = static_cast<std::uint8_t>(mesh::stream_mode::substream);
  mesh::context& part = protocol.contexts.open(world, {split});
  REQUIRE(receive(frames::open{.context_id = 1, .kind = static_cast<std::uint8_t>(split)}));
  REQUIRE(receive(frames::stream_open{.context_id = 1, .id = 1}));
  REQUIRE(receive(frames::stream_open{.context_id = 1, .id = 2, .mode = substream, .number = 2}));
  protocol.contexts.narrow(part, {0});
  CHECK(part.streams.empty());
  CHECK(part.accept_queues.empty());
}

}  // namespace
}  // namespace convene::test
