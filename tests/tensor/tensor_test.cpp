#include <algorithm>
#include <list>
#include <string>
#include <vector>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include <convene/error.hpp>
#include <convene/tensor.hpp>

namespace convene::test {
namespace {

using Catch::Matchers::ContainsSubstring;

template <class From>
constexpr bool writable = std::is_convertible_v<From, tensor_view>;
template <class From>
constexpr bool readable = std::is_convertible_v<From, const_tensor_view>;

static_assert(writable<std::vector<float>&> && writable<std::span<float>> &&
              writable<std::string&>);
static_assert(writable<int (&)[3]> && writable<const tensor&>);  // NOLINT(modernize-avoid-c-arrays)
static_assert(readable<const std::vector<float>&> && !writable<const std::vector<float>&>);
static_assert(readable<std::span<const int>> && !writable<std::span<const int>>);
static_assert(readable<tensor_view> && readable<tensor&> && !writable<const_tensor_view>);
// A view of a temporary would dangle.
static_assert(!readable<std::vector<float>> && !readable<const std::vector<float>>);
static_assert(!readable<tensor> && !writable<tensor>);
static_assert(!readable<std::list<float>&> && !readable<std::vector<bool>&> &&
              !readable<std::vector<void*>&>);

static_assert(dtype_of<char> == dtype::uint8 && dtype_of<std::byte> == dtype::uint8);
static_assert(dtype_of<signed char> == dtype::int8 && dtype_of<const long long> == dtype::int64);
static_assert(dtype_of<bool> == dtype::boolean && dtype_of<short> == dtype::int16);
static_assert(dtype_of<std::uint16_t> == dtype::uint16);
static_assert(dtype_of<std::complex<float>> == dtype::complex64 &&
              dtype_of<std::complex<double>> == dtype::complex128);

template <class T>
constexpr bool is_packed_as(dtype type) {
  return dtype_of<indexed<T>> == type && size_of(type) == sizeof(indexed<T>) &&
         sizeof(indexed<T>) == 2 * sizeof(T) && std::is_trivially_copyable_v<indexed<T>>;
}
static_assert(is_packed_as<float>(dtype::indexed_float32) &&
              is_packed_as<double>(dtype::indexed_float64));
static_assert(is_packed_as<std::int32_t>(dtype::indexed_int32) &&
              is_packed_as<std::int64_t>(dtype::indexed_int64));
static_assert(shape::max_elements <= INT64_MAX / size_of(dtype::complex128));

TEST_CASE("a shape has up to eight extents") {
  CHECK(shape().elements() == 1);
  CHECK(shape().dimensions() == 0);
  CHECK(shape(2, 3)[1] == 3);
  CHECK(shape(2, 3U, 4L).elements() == 24);
  CHECK(shape(2, 0).elements() == 0);
  CHECK(shape(2, 3) != shape(3, 2));
  CHECK(shape(std::vector<std::size_t>{2, 3}) == shape(2, 3));
  CHECK(to_string(shape(2, 3)) == "[2, 3]");
  CHECK_THROWS_WITH(shape(2, -3), ContainsSubstring("extent 1 is negative (-3)"));
  CHECK_THROWS_WITH(shape(1L << 40, 1L << 40), ContainsSubstring("is more than"));
  CHECK_THROWS_WITH(shape(std::vector<std::size_t>(9, 1)),
                    ContainsSubstring("more than 8 dimensions"));
}

TEST_CASE("a view describes the memory that it refers to") {
  std::vector<double> numbers{1, 2, 3};
  const tensor_view view = numbers;
  CHECK(view.data() == numbers.data());
  CHECK(view.dtype() == dtype::float64);
  CHECK(view.shape() == shape(3));
  CHECK(view.device() == device::host());
  CHECK(view.size_bytes() == 24);
  CHECK(const_tensor_view(view).as<double>()[2] == 3);
  CHECK(tensor_view().empty());
  CHECK(tensor_view().as<float>().empty());
  CHECK(to_string(tensor_view(nullptr, dtype::int8, shape(0), device::cuda(2)).device()) ==
        "cuda:2");
}

TEST_CASE("typed access is checked") {
  const tensor floats(dtype::float32, shape(4));
  CHECK_THROWS_WITH(floats.as<int>(), ContainsSubstring("holds float32, not int32"));
  const tensor halves(dtype::bfloat16, shape(4));
  CHECK(halves.as<std::uint16_t>().size() == 4);
  CHECK_THROWS_AS(halves.as<float>(), exception);
  const tensor packed(dtype::float4_e2m1x2, shape(4));
  CHECK(packed.as<std::uint8_t>().size() == 4);
  const tensor waves(dtype::complex64, shape(4));
  CHECK(waves.as<std::complex<float>>().size() == 4);
  CHECK_THROWS_WITH(waves.as<indexed<float>>(),
                    ContainsSubstring("complex64, not indexed_float32"));
  const tensor_view crooked(static_cast<char*>(floats.data()) + 1, dtype::float32, shape(2));
  CHECK_THROWS_WITH(crooked.as<float>(), ContainsSubstring("not aligned to 4"));
}

TEST_CASE("a tensor is zeroed, aligned and shared") {
  tensor first(dtype::int32, shape(2, 3));
  CHECK(reinterpret_cast<std::uintptr_t>(first.data()) % 64 == 0);
  CHECK(std::ranges::count(first.as<int>(), 0) == 6);
  const tensor copy = first;
  first.as<int>()[5] = 7;
  const tensor moved = std::move(first);
  CHECK(copy.as<const int>()[5] == 7);
  CHECK(moved.data() == copy.data());
  CHECK(first.empty());  // NOLINT(bugprone-use-after-move): it is promised
}

TEST_CASE("a tensor keeps foreign memory alive") {
  auto owner = std::make_shared<std::vector<float>>(3, 1.0F);
  const std::weak_ptr<void> watcher = owner;
  tensor wrapped(*owner, owner);
  owner.reset();
  CHECK(wrapped.as<float>()[2] == 1);
  wrapped = {};
  CHECK(watcher.expired());
}

}  // namespace
}  // namespace convene::test
