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
  for (int k = 0; is_collective(static_cast<op_kind>(k)); ++k) {
    const auto kind = static_cast<op_kind>(k);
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

TEST_CASE("left to choose, it uses Gloo between hosts, for all but small data") {
  const cpu::group_facts hosts{.size = 4, .one_host = false};
  CHECK(choose(hosts, call_of(op_kind::all_reduce, 1 << 20)) == algorithm::gloo);
  CHECK(choose(hosts, call_of(op_kind::all_reduce, 2)) == algorithm::reduce_at_receivers);
  CHECK(choose({.size = 4}, call_of(op_kind::all_reduce, 1 << 20)) == algorithm::reduce_in_shares);
  CHECK(choose({.size = 64}, call_of(op_kind::all_reduce, 2)) == algorithm::gloo);
  CHECK(choose({.size = 64, .one_host = false, .preference = algorithm_kind::direct},
               call_of(op_kind::all_reduce, 1 << 20)) == algorithm::reduce_in_shares);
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
