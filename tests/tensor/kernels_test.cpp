#include "tensor/kernels.hpp"

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <numeric>

#include <catch2/catch_test_macros.hpp>
#include <hwy/targets.h>

#include "support/oracle.hpp"

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

namespace convene::test {
namespace {

/// Runs `body` with each instruction set that this processor has.
template <class Body>
void on_every_target(Body body) {
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    CAPTURE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    hwy::GetChosenTarget().Update(target);
    body();
  }
  hwy::SetSupportedTargetsForTest(0);
}

/// Through buffers that are all off by one byte.
bytes apply(kernels::fold_function kernel, std::vector<bytes> inputs, std::size_t count,
            dtype out_type, int divisor) {
  std::vector<const std::byte*> sources;
  for (bytes& input : inputs) {
    input.insert(input.begin(), std::byte{});
    sources.push_back(input.data() + 1);
  }
  bytes out(1 + count * size_of(out_type));
  kernel(out.data() + 1, sources, count, divisor);
  return {out.begin() + 1, out.end()};
}

TEST_CASE("every kernel equals the serial fold, bit for bit, on arbitrary bits") {
  on_every_target([] {
    std::uint64_t seed = 0;
    for (const dtype type : reducible_dtypes) {
      for (const reduce_op op : reductions) {
        REQUIRE(kernels::can_reduce(type, op) == has_reduction(type, op));
        if (!has_reduction(type, op)) continue;
        for (const int ranks : {1, 2, 3, 7}) {
          for (const std::size_t count : {0U, 1U, 15U, 64U, 1031U}) {
            CAPTURE(to_string(type), to_string(op), ranks, count);
            std::vector<bytes> inputs;
            while (std::ssize(inputs) < ranks)
              inputs.push_back(random_bytes(count * size_of(type), ++seed));
            const bool equal = apply(kernels::find_fold(type, op), inputs, count, type,
                                     kernels::divisor_of(op, ranks)) == fold(type, op, inputs);
            REQUIRE(equal);
          }
        }
      }
    }
  });
}

TEST_CASE("booleans and ties between indexed values fold alike in every order") {
  constexpr std::size_t count = 1031;
  on_every_target([] {
    for (const dtype type : reducible_dtypes) {
      for (const reduce_op op : reductions) {
        if ((type != dtype::boolean && !is_indexed(type)) || !has_reduction(type, op)) continue;
        CAPTURE(to_string(type), to_string(op));
        std::vector inputs{orderless_elements(type, count, 1), orderless_elements(type, count, 2),
                           orderless_elements(type, count, 3)};
        const bytes expected = fold(type, op, inputs);
        for (std::size_t order = 0; order < 6; ++order) {
          std::swap(inputs[order % 2], inputs[order % 2 + 1]);
          REQUIRE((apply(kernels::find_fold(type, op), inputs, count, type, 1) == expected));
        }
      }
    }
  });
}

/// While it lives, the thread rounds down, and on x86-64 also takes subnormals for zero.
class careless_arithmetic {
 public:
  careless_arithmetic() {
    std::fegetenv(&before_);
    std::fesetround(FE_DOWNWARD);
#ifdef __x86_64__
    _mm_setcsr(_mm_getcsr() | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
#endif
  }
  ~careless_arithmetic() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_{};
};

TEST_CASE("a thread's floating-point mode changes no result, and is left as it was") {
  constexpr std::size_t count = 8191;  // One in 256 random float32 is subnormal.
  for (const dtype type : reducible_dtypes) {
    for (const reduce_op op : reductions) {
      if (!has_reduction(type, op)) continue;
      CAPTURE(to_string(type), to_string(op));
      std::vector inputs(3, random_bytes(count * size_of(type), 1));
      const bytes expected = fold(type, op, inputs);
      on_every_target([&] {
        const careless_arithmetic mode;
        const bool equal = apply(kernels::find_fold(type, op), inputs, count, type,
                                 kernels::divisor_of(op, 3)) == expected;
        REQUIRE(equal);
        REQUIRE(std::fegetround() == FE_DOWNWARD);
      });
    }
  }
}

TEST_CASE("a copy writes its bytes and no others, at any alignment") {
  on_every_target([] {
    const bytes from = random_bytes(20000, 1);
    for (const std::size_t size : {1U, 8191U, 8192U, 19001U}) {
      for (std::size_t shift = 0; shift < 70; ++shift) {
        bytes to(20000);
        bytes expected = to;
        std::copy_n(&from[shift / 3], size, &expected[shift]);
        kernels::copy(&to[shift], std::span(from).subspan(shift / 3, size), shift % 2 == 0);
        REQUIRE((to == expected));
      }
    }
  });
}

TEST_CASE("the output may be any of the sources") {
  for (std::size_t shared = 0; shared < 3; ++shared) {
    std::vector inputs{rough_floats(dtype::float32, 99, 1), rough_floats(dtype::float32, 99, 2),
                       rough_floats(dtype::float32, 99, 3)};
    const bytes expected = fold(dtype::float32, reduce_op::sum, inputs);
    const std::array<const std::byte*, 3> sources{inputs[0].data(), inputs[1].data(),
                                                  inputs[2].data()};
    kernels::find_fold(dtype::float32, reduce_op::sum)(inputs[shared].data(), sources, 99, 1);
    CHECK(inputs[shared] == expected);
  }
}

TEST_CASE("the oracle's 16-bit floats are the standard ones") {
  const auto bits = [](dtype type, double value) {
    const bytes b = to_floats(type, std::array{value});
    return std::bit_cast<std::uint16_t>(std::array{b[0], b[1]});
  };
  CHECK(bits(dtype::float16, 1) == 0x3C00);
  CHECK(bits(dtype::float16, -65504) == 0xFBFF);
  CHECK(bits(dtype::float16, 65520) == 0x7C00);
  CHECK(bits(dtype::float16, 0x1p-24) == 0x0001);
  CHECK(bits(dtype::float16, 2049) == 0x6800);
  CHECK(bits(dtype::float16, 2051) == 0x6802);
  CHECK(bits(dtype::bfloat16, 3.14159265) == 0x4049);
}

TEST_CASE("every 16-bit float widens exactly, and what lies between them rounds to nearest even") {
  constexpr std::size_t count = 1 << 16;
  std::vector<std::uint16_t> patterns(count);
  std::iota(patterns.begin(), patterns.end(), 0);
  const auto raw = std::as_bytes(std::span(patterns));
  const bytes halves(raw.begin(), raw.end());

  for (const dtype type : {dtype::float16, dtype::bfloat16}) {
    std::vector<double> exact;
    std::vector<double> between;
    for (std::size_t i = 0; i < count; ++i) {
      exact.push_back(float_at(type, halves, i));
      const auto tie =
          static_cast<float>((exact.back() + float_at(type, halves, (i + 1) % count)) / 2);
      between.insert(between.end(), {std::nextafter(tie, 0.0F), tie, std::nextafter(tie, 2 * tie)});
    }
    between.insert(between.end(), {65519.0, 65520.0, 1e30, -0x1.FFFFFEp127});
    on_every_target([&] {
      CAPTURE(to_string(type));
      const bool widened = apply(kernels::find_widen(type), {halves}, count, dtype::float32, 1) ==
                           to_floats(dtype::float32, exact);
      CHECK(widened);
      const bool narrowed = apply(kernels::find_narrow(type), {to_floats(dtype::float32, between)},
                                  between.size(), type, 1) == to_floats(type, between);
      CHECK(narrowed);
    });
  }
}

}  // namespace
}  // namespace convene::test
