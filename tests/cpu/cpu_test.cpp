#include <thread>

#include <catch2/catch_test_macros.hpp>

#include "cpu/algorithm.hpp"
#include "cpu/fiber.hpp"

namespace convene::test {
namespace {

using cpu::algorithm;
using cpu::choose;
using detail::op_kind;

mesh::signature call_of(op_kind kind, std::uint64_t count, dtype type = dtype::float32) {
  return {.count = count, .kind = kind, .type = static_cast<std::uint8_t>(type)};
}

TEST_CASE("asked for Gloo, it uses Gloo wherever Gloo has the collective") {
  const cpu::group_facts group{.size = 3, .preference = algorithm_kind::gloo};
  for (const auto& row : detail::op_trait::table) {
    const op_kind kind = row.kind;
    if (!is_collective(kind)) continue;
    CAPTURE(to_string(kind));
    for (const dtype type : {dtype::float32, dtype::bfloat16}) {
      CHECK((choose(group, call_of(kind, 1, type)) == algorithm::gloo) ==
            (kind != op_kind::reduce_scatter && kind != op_kind::split));
    }
  }
  mesh::signature reproducible = call_of(op_kind::all_reduce, 1000);
  reproducible.flags = mesh::signature::reproducible;
  CHECK(choose(group, reproducible) != algorithm::gloo);
}

cpu::group_facts spread_over(const std::vector<int>& hosts, int rank = 0,
                             algorithm_kind preference = algorithm_kind::automatic) {
  return cpu::facts_of(mesh::group::everyone(rank, static_cast<int>(hosts.size())), hosts,
                       preference);
}

TEST_CASE("left to choose, it uses Gloo between hosts, for all but small data") {
  const cpu::group_facts hosts = spread_over({0, 1, 2, 3});
  CHECK(choose(hosts, call_of(op_kind::all_reduce, 1 << 20)) == algorithm::gloo);
  CHECK(choose(hosts, call_of(op_kind::all_reduce, 2)) == algorithm::reduce_at_receivers);
  CHECK(choose({.size = 4}, call_of(op_kind::all_reduce, 1 << 20)) == algorithm::reduce_in_shares);
  CHECK(choose({.size = 64}, call_of(op_kind::all_reduce, 2)) == algorithm::doubling);
  CHECK(choose({.size = 64}, call_of(op_kind::all_reduce, 4096)) == algorithm::gloo);
  CHECK(choose(spread_over({0, 1, 2, 3}, 0, algorithm_kind::direct),
               call_of(op_kind::all_reduce, 1 << 20)) == algorithm::reduce_in_shares);
}

TEST_CASE("ranks that share hosts reduce there first, unless that would change the result") {
  const cpu::group_facts pairs = spread_over({0, 1, 0, 1});
  mesh::signature large = call_of(op_kind::all_reduce, 1 << 20);
  CHECK(choose(pairs, large) == algorithm::reduce_by_hosts);
  CHECK(choose(pairs, call_of(op_kind::all_reduce, 1 << 20, dtype::float16)) ==
        algorithm::reduce_in_shares);
  large.flags = mesh::signature::reproducible;
  CHECK(choose(pairs, large) == algorithm::reduce_in_shares);
}

TEST_CASE("a rank has a counterpart on every host, or on none") {
  const std::vector hosts{0, 1, 0, 1, 0};
  const cpu::host_map second = *spread_over(hosts, 2).spread;
  CHECK(second.neighbours == std::vector{0, 2, 4});
  CHECK(second.counterparts == std::vector{2, 3});
  CHECK(std::tie(second.hosts, second.fewest, second.most) == std::tuple(2, 2, 3));
  CHECK(spread_over(hosts, 4).spread->counterparts.empty());
  CHECK(cpu::facts_of(mesh::group({3, 1}, 1, 5), hosts, {}).one_host());
}

TEST_CASE("a reduction does not expose what it is about to overwrite") {
  using enum mesh::operation::exposure;
  std::array<float, 8> memory{};
  const auto exposed = [&](op_kind kind, std::size_t out, int rank) {
    const std::span all(memory);
    return cpu::exposure_for({kind, all.first(4), all.subspan(out, 2), 0, {}}, rank);
  };
  CHECK(exposed(op_kind::reduce_scatter, 2, 1) == none);
  CHECK(exposed(op_kind::reduce_scatter, 4, 1) == arena_only);
  CHECK(exposed(op_kind::all_gather, 0, 0) == any);
  CHECK(exposed(op_kind::reduce, 0, 0) == none);
  CHECK(exposed(op_kind::reduce, 0, 1) == arena_only);
}

TEST_CASE("a fiber parks, moves between threads, throws and is reused") {
  cpu::fiber f(true);
  int steps = 0;
  f.assign([&] {
    for (; steps < 2; ++steps) f.park();
    throw std::range_error("inside");
  });
  CHECK_FALSE(f.resume());
  std::jthread([&] { f.resume(); }).join();
  CHECK(steps == 1);
  CHECK(f.active());
  const std::exception_ptr thrown = f.resume();
  REQUIRE(thrown);
  CHECK_THROWS_AS(std::rethrow_exception(thrown), std::range_error);
  CHECK_FALSE(f.active());

  f.assign([&] { steps = 10; });
  CHECK_FALSE(f.resume());
  CHECK(steps == 10);
}

}  // namespace
}  // namespace convene::test
