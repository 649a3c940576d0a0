#include "transfer/reshard_plan.hpp"

#include <algorithm>
#include <map>
#include <random>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "transfer/reshard_messages.hpp"

namespace convene::test {
namespace {

using transfer::box;
using transfer::held_box;

transfer::holdings holdings_of(const std::vector<held_box>& boxes) {
  transfer::holdings all;
  for (const held_box& held : boxes) all.add(held);
  all.sort();
  return all;
}

TEST_CASE("a plan takes each wanted element once, from this rank if it can, or names a gap") {
  constexpr std::size_t side = 6;
  std::array<int, 2> seen{};
  for (std::uint64_t seed = 0; seed < 1500; ++seed) {
    CAPTURE(seed);
    std::mt19937_64 random(seed);
    const auto random_box = [&] {
      box b(shape(0, 0, 0), shape(side, side, side));
      for (std::size_t d = 0; d < 3; ++d) {
        if (random() % 2 == 0) continue;
        b.begin[d] = random() % side;
        b.end[d] = b.begin[d] + 1 + random() % (side - b.begin[d]);
      }
      return b;
    };
    std::vector<held_box> held;
    const std::size_t count = random() % 12;
    held.reserve(count);
    for (std::uint32_t i = 0; i < count; ++i)
      held.push_back(
          {i % 3 == 2 ? held.back().place : random_box(), static_cast<int>(random() % 4), i});
    const box wanted = random_box();
    std::vector<held_box> parts;
    const auto gap =
        transfer::reshard_planner(1, 4).plan(holdings_of(held), wanted, 1 << 16, parts);
    ++seen[gap ? 0 : 1];
    REQUIRE((!gap || (gap->elements() > 0 && wanted.contains(*gap))));
    bool is_right = std::ranges::all_of(parts, [&](const held_box& part) {
      return held.at(part.index).rank == part.rank && held[part.index].place.contains(part.place);
    });
    for (std::size_t e = 0; e < side * side * side; ++e) {
      const box element(shape(e / side / side, e / side % side, e % side), shape(1, 1, 1));
      const auto has = [&](const held_box& b) { return b.place.contains(element); };
      const auto has_here = [&](const held_box& b) { return b.rank == 1 && has(b); };
      const bool moves = wanted.contains(element) && std::ranges::any_of(held, has);
      is_right =
          is_right && std::ranges::count_if(parts, has) == (moves ? 1 : 0) &&
          std::ranges::any_of(parts, has_here) == (moves && std::ranges::any_of(held, has_here)) &&
          (moves || !wanted.contains(element) || gap) && !(moves && gap && gap->contains(element));
    }
    REQUIRE(is_right);
  }
  CHECK(std::ranges::min(seen) > 300);
}

TEST_CASE("replicas share a large box, and take turns with small ones") {
  const auto loads = [](const shape& extents, int repeats, int receivers) {
    const box whole(shape(0, 0), extents);
    const transfer::holdings all = holdings_of({{whole, 0}, {whole, 1}, {whole, 2}});
    std::vector<held_box> parts;
    for (int rank = 3; rank < 3 + receivers; ++rank) {
      transfer::reshard_planner planner(rank, 6);
      for (int i = 0; i < repeats; ++i) CHECK(!planner.plan(all, whole, 4, parts));
    }
    std::vector<std::size_t> by_rank(3);
    for (const held_box& part : parts)
      by_rank.at(static_cast<std::size_t>(part.rank)) += part.place.elements();
    return by_rank;
  };
  CHECK(loads(shape(3000, 1000), 1, 1) == std::vector<std::size_t>(3, 1'000'000));
  CHECK(loads(shape(1, 3'000'000), 1, 1) == std::vector<std::size_t>(3, 1'000'000));
  CHECK(loads(shape(2, 5), 6, 1) == std::vector<std::size_t>(3, 20));
  CHECK(loads(shape(2, 5), 1, 3) == std::vector<std::size_t>(3, 10));
}

TEST_CASE("planning looks at the boxes near a wanted one, and never at rows") {
  constexpr std::size_t rows = std::size_t{1} << 40;
  std::vector<held_box> columns;
  columns.reserve(10'000);
  for (std::uint32_t i = 0; i < 10'000; ++i)
    columns.push_back({box(shape(0, 2 * i), shape(rows, 2)), 1, i});
  const transfer::holdings all = holdings_of(columns);
  const box wanted(shape(5, 777), shape(rows - 5, 4));
  CHECK(all.near(wanted).size() == 3);
  std::vector<held_box> parts;
  CHECK(!transfer::reshard_planner(0, 2).plan(all, wanted, 1, parts));
  CHECK(parts.size() == 3);
}

TEST_CASE("rows that are dealt to two ranks in turn are planned in one sweep") {
  constexpr std::uint32_t rows = 200'000;  // Comparing every pair would outlast the test's timeout.
  std::vector<held_box> dealt;
  dealt.reserve(rows);
  for (std::uint32_t i = 0; i < rows; ++i)
    dealt.push_back({box(shape(i, 0), shape(1, 4)), static_cast<int>(i % 2), i / 2});
  std::vector<held_box> parts;
  CHECK(!transfer::reshard_planner(0, 2).plan(holdings_of(dealt), box(shape(0, 0), shape(rows, 4)),
                                              1, parts));
  CHECK(parts.size() == rows);
}

TEST_CASE("a peer's boxes are checked before they are used") {
  std::array<float, 6> memory{};
  const detail::shard held{
      "w", {memory.data(), dtype::float32, shape(2, 3)}, false, shape(9, 3), shape(4, 0)};
  core::encoder message;
  transfer::put_announcement(message, held);
  core::decoder whole(message.bytes());
  const transfer::announced_box said = transfer::get_announcement(whole);
  CHECK((said.name == "w" && said.facts == transfer::tensor_facts::of(held) &&
         said.place == transfer::place_of(held) && whole.finished()));
  for (std::size_t size = 0; size < message.bytes().size(); ++size) {
    core::decoder cut(std::string_view(message.bytes()).substr(0, size));
    CHECK_THROWS_WITH(transfer::get_announcement(cut),
                      Catch::Matchers::ContainsSubstring("malformed"));
  }

  const auto is_granted = [&](const held_box& part) {
    core::encoder request;
    transfer::put_request(request, part);
    core::decoder in(request.bytes());
    try {
      return transfer::get_request(in, {&held, 1}).place == part.place;
    } catch (const exception&) {
      return false;
    }
  };
  CHECK(is_granted({box(shape(5, 1), shape(1, 2))}));
  CHECK(!is_granted({box(shape(5, 1), shape(1, 2)), 0, 1}));
  CHECK(!is_granted({box(shape(5, 1), shape(2, 2))}));
  CHECK(!is_granted({box(shape(3, 1), shape(1, 2))}));
  CHECK(!is_granted({box(shape(4), shape(1))}));
}

}  // namespace
}  // namespace convene::test
