#include "mesh/node.hpp"

#include <cstdlib>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "mesh/simulation.hpp"
#include "mesh/wire.hpp"
#include "support/oracle.hpp"

namespace convene::test {
namespace {

using detail::op_kind;
using mesh::frame_type;

/// Rank 0 of 2, whose frames the test reads and writes itself.
struct lone_node {
  static constexpr std::size_t budget = 4096;
  static constexpr std::size_t max_payload = 1024;

  lone_node() {
    node.set_link(0, max_payload, nullptr);
    node.set_link(1, max_payload, nullptr);
  }

  bool receive(const mesh::header& head, const void* payload = nullptr) {
    return node.received(1, std::bit_cast<link::frame_head>(head),
                         static_cast<const std::byte*>(payload));
  }

  std::vector<mesh::header> sent(std::size_t most = SIZE_MAX) {
    std::vector<mesh::header> heads;
    std::array<link::frame, 1> frame;
    while (heads.size() < most && node.outgoing(1, frame, 1) == 1) {
      std::memcpy(static_cast<void*>(&heads.emplace_back()), frame[0].head.data(),
                  sizeof(mesh::header));
      node.written(1, frame[0].size());
    }
    return heads;
  }

  core::pool pool;
  mesh::node node{0, 2, budget, pool};
  mesh::lane& lane = node.open(0);
};

constexpr mesh::signature a_send{.kind = op_kind::send};

TEST_CASE("the mesh keeps its promises in seeded simulations") {
  const fault injected = GENERATE(fault::none, fault::cancellation, fault::mismatch, fault::death);
  const char* setting = std::getenv("SIMULATION_SEEDS");
  const std::uint64_t seeds = setting != nullptr ? std::stoull(setting) : 750;
  coverage seen;
  for (std::uint64_t seed = 0; seed < seeds; ++seed) {
    CAPTURE(injected, seed);
    REQUIRE_NOTHROW(simulate(seed, injected, seen));
  }
  CHECK(seen.successes > 0);
  CHECK(seen.landings > 0);
  CHECK(seen.offers > 0);
  CHECK((seen.failures > 0) == (injected != fault::none));
  CHECK((seen.sends_past_recall > 0) == (injected == fault::cancellation));
}

TEST_CASE_METHOD(lone_node, "a small message overtakes a large one") {
  const bytes large(100 * max_payload);
  std::array<mesh::exchange, 2> sends;
  node.begin_point_to_point(sends[0], lane, a_send, 1, 0);
  node.send(sends[0], sends[0].own, 1, large);
  REQUIRE(receive({.type = frame_type::grant, .number = sent().at(0).number}));
  REQUIRE(sent(3).back().type == frame_type::data);

  node.begin_point_to_point(sends[1], lane, a_send, 1, 1);
  node.send(sends[1], sends[1].own, 1, std::span(large).first(8));
  const auto rest = sent();
  CHECK(rest.front().type == frame_type::message);
  CHECK(rest.size() == 98);
}

TEST_CASE_METHOD(lone_node, "cancellations that a peer has not taken become one notice") {
  for (int i = 0; i < 1000; ++i) {
    mesh::exchange x;
    node.begin_collective(x, lane, {});
    node.close_ring(x);
    node.probe(x);
    node.fail(x, error(errc::cancelled));
  }
  const auto heads = sent();
  REQUIRE(heads.size() == 1);
  CHECK(heads[0].type == frame_type::failed);
  CHECK(heads[0].number == 1000);
}

TEST_CASE_METHOD(lone_node, "a peer that overdraws its budget is refused") {
  const bytes payload(max_payload);
  const mesh::header head{.length = max_payload, .type = frame_type::message, .sig = a_send};
  for (std::size_t i = 0; i < budget / mesh::charge_for(max_payload); ++i)
    REQUIRE(receive(head, payload.data()));
  CHECK_FALSE(receive(head, payload.data()));
}

TEST_CASE_METHOD(lone_node, "malformed frames are refused") {
  const bytes junk(16, std::byte{0xFF});
  CHECK_FALSE(receive({.type = std::bit_cast<frame_type>(std::uint8_t{200})}));
  CHECK_FALSE(receive({.length = 3, .type = frame_type::offer, .number = 1}, junk.data()));
  CHECK_FALSE(receive({.length = 16, .type = frame_type::failed}, junk.data()));
  CHECK_FALSE(receive({.type = frame_type::credit, .number = 1}));
  CHECK_FALSE(receive({.type = frame_type::check, .sig = a_send}));

  SECTION("data past the end of its receive") {
    bytes target(8);
    const std::uint64_t size = target.size();
    mesh::exchange x;
    node.begin_point_to_point(x, lane, a_send, 1, 0);
    node.receive(x, x.own, 1, target);
    REQUIRE(receive({.length = 8, .type = frame_type::offer, .number = 1, .sig = a_send}, &size));
    const mesh::header too_long{.length = 16, .type = frame_type::data, .number = 1};
    CHECK(node.landing(1, std::bit_cast<link::frame_head>(too_long)) == nullptr);
    CHECK_FALSE(receive(too_long, junk.data()));
    CHECK(target == bytes(8));
  }
}

TEST_CASE_METHOD(lone_node, "a probe is answered only for a collective that has started") {
  REQUIRE(receive({.type = frame_type::probe}));
  CHECK(sent().empty());
  mesh::exchange x;
  node.begin_collective(x, lane, {});
  const auto heads = sent();
  REQUIRE(heads.size() == 1);
  CHECK(heads[0].type == frame_type::progress);
  CHECK(heads[0].sequence == 1);
}

TEST_CASE_METHOD(lone_node, "nothing is queued for a rank that has left") {
  REQUIRE(receive({.type = frame_type::leave, .sequence = 1}));
  node.disconnected(1, "it has exited");
  mesh::exchange x;
  node.begin_collective(x, lane, {});
  node.close_ring(x);
  node.send(x, x.own, 1, {});
  CHECK_FALSE(node.has_output());
  node.fail(x, error(errc::cancelled));
}

TEST_CASE("failed ranges keep the first cause and merge equal ones") {
  mesh::failed_ranges ranges;
  ranges.add(2, 4, error(errc::cancelled));
  ranges.add(4, 6, error(errc::cancelled));
  CHECK(ranges.size() == 1);
  ranges.add(1, 8, error(errc::timed_out));
  for (std::uint64_t sequence = 0; sequence < 9; ++sequence) {
    CAPTURE(sequence);
    const error cause = ranges.take(sequence);
    CHECK((cause == errc::cancelled) == (sequence >= 2 && sequence < 6));
    CHECK(static_cast<bool>(cause) == (sequence >= 1 && sequence < 8));
  }
  CHECK(ranges.size() == 0);
}

}  // namespace
}  // namespace convene::test
