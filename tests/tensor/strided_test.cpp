#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <set>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <dlpack/dlpack.h>

#include <convene/dlpack.hpp>

#include "support/layouts.hpp"
#include "tensor/copies_2d.hpp"
#include "tensor/overlap.hpp"

namespace convene::test {
namespace {

using Catch::Matchers::ContainsSubstring;
using kernels::buffer_cursor;

tensor stored(const random_layout& layout, dtype type, const bytes& elements) {
  tensor storage(type, layout.storage_shape());
  std::ranges::copy(layout.image(elements), static_cast<std::byte*>(storage.data()));
  return storage;
}

bytes bytes_of(const tensor& storage) {
  const auto* const first = static_cast<const std::byte*>(storage.data());
  return {first, first + storage.size_bytes()};
}

std::vector<int> values_of(const const_strided_view& view) {
  std::vector<int> values(view.size());
  buffer_cursor(view).pack(values.data(), view.size_bytes());
  return values;
}

/// A tensor of ints that count from 0.
tensor counting(const shape& extents) {
  tensor made(dtype::int32, extents);
  std::iota(made.as<int>().begin(), made.as<int>().end(), 0);
  return made;
}

/// A DLPack tensor in the memory of `storage`, which begins at its element `first`.
strided_view with_strides(const tensor& storage, std::vector<std::int64_t> extents,
                          std::vector<std::int64_t> strides, std::size_t first) {
  return view_dlpack_strided(DLTensor{.data = storage.data(),
                                      .device = {kDLCPU, 0},
                                      .ndim = static_cast<std::int32_t>(extents.size()),
                                      .dtype = {kDLInt, 32, 1},
                                      .shape = extents.data(),
                                      .strides = strides.data(),
                                      .byte_offset = first * sizeof(int)});
}

TEST_CASE("slices, transposes and blocks compose as NumPy's do") {
  const tensor x = counting(shape(3, 4));
  CHECK(values_of(slice(x, 1, 1, 3)) == std::vector{1, 2, 5, 6, 9, 10});
  CHECK(values_of(transposed(slice(x, 1, 1, 3), 0, 1)) == std::vector{1, 5, 9, 2, 6, 10});
  CHECK(values_of(blocks(slice(x, 1, 0, 2), {2, 0, 2})) == std::vector{8, 9, 0, 1, 8, 9});
  CHECK(values_of(blocks(blocks(x, {2, 0, 1}), {3, 0, 1}, 1)) ==
        std::vector{11, 8, 9, 3, 0, 1, 7, 4, 5});
  CHECK(values_of(slice(blocks(blocks(x, {2, 0, 1}), {1, 1, 0}), 0, 1, 3)) ==
        std::vector{0, 1, 2, 3, 8, 9, 10, 11});
  CHECK(blocks(x, std::vector<short>()).shape() == shape(0, 4));
  CHECK(slice(x, 0, 3, 3).empty());
  CHECK(transposed(tensor(dtype::int8, shape(0, 1L << 58)), 0, 1).empty());

  CHECK(slice(x, 0, 1, 3).is_contiguous());
  CHECK(blocks(x, {1, 2}).is_contiguous());
  CHECK(transposed(transposed(x, 0, 1), 1, 0).is_contiguous());
  CHECK(!blocks(x, {2, 1}).is_contiguous());
}

TEST_CASE("a view is writable if its source is, and keeps a tensor alive") {
  std::vector<int> numbers(4);
  static_assert(std::is_same_v<decltype(slice(numbers, 0, 0, 1)), strided_view>);
  static_assert(
      std::is_same_v<decltype(slice(std::as_const(numbers), 0, 0, 1)), const_strided_view>);
  static_assert(!std::is_convertible_v<const_strided_view, strided_view>);
  static_assert(!std::is_convertible_v<strided_view, tensor_view>);
  static_assert(!std::is_convertible_v<tensor, strided_view>);
  static_assert(!detail::view_source<std::vector<int>>);

  auto owner = std::make_shared<int>();
  const std::weak_ptr<int> alive = owner;
  strided_view view = blocks(slice(tensor(numbers, std::move(owner)), 0, 1, 4), {2, 0});
  CHECK((!alive.expired() && view.data() == &numbers[3]));
  view = {};
  CHECK(alive.expired());
}

TEST_CASE("what is out of range is refused by name") {
  const tensor x = counting(shape(3, 4));
  CHECK_THROWS_WITH(slice(x, 2, 0, 0), "slice: the shape [3, 4] has no dimension 2");
  CHECK_THROWS_WITH(slice(x, 1, 2, 5),
                    "slice: 2 to 5 is not within dimension 1 of the shape [3, 4]");
  CHECK_THROWS_WITH(slice(x, 1, 2, 1), ContainsSubstring("2 to 1"));
  CHECK_THROWS_WITH(slice(x, 1, 0, SIZE_MAX), ContainsSubstring("0 to -1"));
  CHECK_THROWS_WITH(transposed(x, 0, 2), ContainsSubstring("no dimension 2"));
  CHECK_THROWS_WITH(blocks(x, {0, 3}), ContainsSubstring("entry 1 of the indices is 3"));
  CHECK_THROWS_WITH(blocks(x, {-1}), ContainsSubstring("entry 0 of the indices is -1"));
  CHECK_THROWS_WITH(blocks(counting(shape()), {0}), ContainsSubstring("no dimension 0"));
  CHECK_THROWS_WITH(slice(tensor_view(nullptr, dtype::int8, shape(2)), 0, 1, 2),
                    ContainsSubstring("null pointer"));
}

TEST_CASE("a cursor moves a view's elements in pieces of any size, and touches no gap") {
  constexpr std::array types{dtype::uint8, dtype::float16, dtype::int32, dtype::float64};
  for (std::uint64_t seed = 0; seed < 1500; ++seed) {
    CAPTURE(seed);
    std::mt19937_64 random(seed);
    const dtype type = types[seed % types.size()];
    const std::size_t count = seed % 50 == 0 ? 7200 : random() % 361;
    const bytes elements = random_bytes(count * size_of(type), seed);
    const random_layout here(type, random_shape(count, random()), random());
    const random_layout there(type, random_shape(count, random()), random());
    const tensor source = stored(here, type, elements);
    const std::array targets{stored(there, type, {}), stored(there, type, {})};
    const std::array views{here.cut_from(source), there.cut_from(targets[0]),
                           there.cut_from(targets[1])};
    std::array cursors{buffer_cursor(views[0]), buffer_cursor(views[1]), buffer_cursor(views[2])};
    bytes packed(elements.size());
    while (cursors[0].remaining() > 0) {
      const std::size_t size = 1 + random() % cursors[0].remaining();
      const std::span piece = std::span(packed).subspan(cursors[0].offset(), size);
      cursors[0].pack(piece.data(), size);
      cursors[1].unpack(piece, seed % 3 == 0);
      cursors[0].copy_to(cursors[2], size);
      for (buffer_cursor& c : cursors) c.advance(size);
    }
    REQUIRE((packed == elements));
    for (const tensor& target : targets) REQUIRE((bytes_of(target) == there.image(elements)));
    REQUIRE(!kernels::overlaps_itself(kernels::layout_of(views[0])));
  }
}

TEST_CASE("runs of every width are packed, many batches at a time") {
  for (const std::size_t width : {1U, 3U, 16U, 250U, 2048U, 2049U, 4096U, 5000U}) {
    CAPTURE(width);
    const std::size_t rows = 3 + 20000 / width;
    const tensor x = counting(shape(rows, width + 1));
    std::vector<std::size_t> picks(rows);
    std::iota(picks.begin(), picks.end(), 0);
    std::ranges::shuffle(picks, std::mt19937_64(width));
    const strided_view columns = slice(x, 1, 0, width);
    const std::vector<int> regular = values_of(columns);
    const std::vector<int> listed = values_of(blocks(columns, picks));
    std::size_t wrong = 0;
    for (std::size_t i = 0; i < rows * width; ++i) {
      const auto at = [&](std::size_t row) { return row * (width + 1) + i % width; };
      if (std::cmp_not_equal(regular[i], at(i / width)) ||
          std::cmp_not_equal(listed[i], at(picks[i / width])))
        ++wrong;
    }
    CHECK(wrong == 0);
  }
}

TEST_CASE("DLPack's strides may be negative or zero, but must stay in the address space") {
  const tensor x = counting(shape(12));
  CHECK(values_of(with_strides(x, {2, 3}, {-4, -1}, 11)) == std::vector{11, 10, 9, 7, 6, 5});
  CHECK(values_of(with_strides(x, {2, 2, 2}, {0, 5, 0}, 1)) == std::vector{1, 1, 6, 6, 1, 1, 6, 6});
  CHECK(with_strides(x, {1, 3}, {INT64_MIN, 1}, 0).is_contiguous());
  for (const std::int64_t stride :
       {INT64_MAX, INT64_MIN, std::int64_t{1} << 60, -(std::int64_t{1} << 55)})
    CHECK_THROWS_WITH(with_strides(x, {3}, {stride}, 0),
                      ContainsSubstring("overflows the address space"));

  auto owner = std::make_shared<int>();
  const std::weak_ptr<int> alive = owner;
  DLManagedTensorVersioned* const given = to_dlpack(tensor(x, std::move(owner)));
  given->dl_tensor.shape[0] = 3;
  given->dl_tensor.strides[0] = 5;
  strided_view taken = slice(from_dlpack_strided(given), 0, 1, 3);
  CHECK((values_of(taken) == std::vector{5, 10} && !alive.expired()));
  taken = {};
  CHECK(alive.expired());
  CHECK_THROWS_WITH(from_dlpack_strided(to_dlpack(x, dlpack_access::read_only)),
                    ContainsSubstring("read-only"));
}

TEST_CASE("overlaps are found exactly, however views interleave") {
  const tensor x = counting(shape(200));
  std::array<int, 4> seen{};
  for (std::uint64_t seed = 0; seed < 4000; ++seed) {
    CAPTURE(seed);
    std::mt19937_64 random(seed);
    const auto between = [&](int low, int high) {
      return std::uniform_int_distribution<std::int64_t>(low, high)(random);
    };
    std::vector<strided_view> views;
    std::vector<kernels::region> regions;
    std::vector<std::set<int>> elements;
    for (int i = 0; i < 3; ++i) {
      strided_view view =
          with_strides(x, {between(1, 3), between(3, 4)}, {between(-9, 9), between(-5, 5)},
                       static_cast<std::size_t>(between(80, 120)));
      if (random() % 3 == 0) view = blocks(view, {between(0, 2), between(0, 2), between(0, 2)}, 1);
      const std::vector<int> values = values_of(views.emplace_back(view));
      const bool repeats =
          elements.emplace_back(values.begin(), values.end()).size() < values.size();
      REQUIRE(kernels::overlaps_itself(kernels::layout_of(view)) == repeats);
      regions.push_back({view.data(), kernels::layout_of(view), view.size_bytes(),
                         !repeats && random() % 2 == 0});
      ++seen[repeats ? 0 : 1];
    }
    const auto clash = [&](std::size_t a, std::size_t b) {
      return (regions[a].is_written || regions[b].is_written) &&
             std::ranges::any_of(elements[a], [&](int e) { return elements[b].contains(e); });
    };
    const auto found = kernels::find_overlap(regions);
    REQUIRE(found.has_value() == (clash(0, 1) || clash(0, 2) || clash(1, 2)));
    if (found) REQUIRE((found->first < found->second && clash(found->first, found->second)));
    ++seen[found ? 2 : 3];
  }
  CHECK(std::ranges::min(seen) > 500);
}

TEST_CASE("a view on a GPU takes as few 2-D copies as its innermost axis allows") {
  const tensor x(dtype::uint8, shape(70'000, 3, 2));
  const auto copies_of = [](const strided_view& view) {
    std::size_t copies = 0;
    kernels::for_each_2d_copy(buffer_cursor(view), [&](const auto&...) { ++copies; });
    CHECK(!kernels::check_2d_copies(*kernels::layout_of(view), "it") == (copies <= 65'536));
    return copies;
  };
  CHECK(copies_of(slice(x, 1, 0, 2)) == 1);
  CHECK(copies_of(slice(x, 2, 0, 1)) == 1);
  CHECK(copies_of(blocks(x, {5, 9, 2, 3})) == 4);
  CHECK(copies_of(transposed(x, 0, 2)) == 6);
  CHECK(copies_of(transposed(slice(x, 0, 0, 32'768), 1, 2)) == 65'536);
  CHECK(copies_of(transposed(x, 1, 2)) == 140'000);
}

}  // namespace
}  // namespace convene::test
