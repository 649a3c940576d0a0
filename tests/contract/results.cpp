// Every collective against the oracle: buffers (rule 5) and numbers (rule 9).

#include <bit>
#include <cmath>
#include <cstring>

#include <convene/tensor.hpp>

#include "contract/trial.hpp"

namespace convene::test {
namespace {

constexpr std::array reduction_kinds{op_kind::all_reduce, op_kind::reduce, op_kind::reduce_scatter};

SCENARIO(every_count_and_placement) {
  const auto ranks = static_cast<std::size_t>(world.size());
  const std::array<std::size_t, 6> counts{0, 1, ranks - 1, 7, 1021, 20011};
  std::uint64_t seed = 0;
  for (const op_kind kind : data_collectives) {
    for (const std::size_t count : counts) {
      for (std::size_t variant = 0; variant < 4; ++variant) {
        ++seed;
        co_await run_trial(world, {.kind = kind,
                                   .count = count,
                                   .type = count % 4 == 1 ? dtype::float32 : dtype::int32,
                                   .root = static_cast<int>(mix(seed) % ranks),
                                   .in_place = variant % 2 == 1,
                                   .misalignment = variant / 2,
                                   .omit_unused = mix(seed + 1000) % 2 == 0,
                                   .seed = seed});
      }
    }
  }
}

/// Several segments and rounds of every algorithm, and more than a ring or a socket holds.
SCENARIO(large_counts) {
  const auto ranks = static_cast<std::size_t>(world.size());
  std::uint64_t seed = 0;
  for (const op_kind kind : data_collectives) {
    const bool whole =
        kind == op_kind::all_reduce || kind == op_kind::reduce || kind == op_kind::broadcast;
    for (std::size_t variant = 0; variant < 2; ++variant) {
      ++seed;
      co_await run_trial(world, {.kind = kind,
                                 .count = whole ? 300007 : 300007 / ranks,
                                 .type = dtype::uint64,
                                 .root = static_cast<int>(seed % ranks),
                                 .in_place = variant == 1,
                                 .misalignment = seed % 3,
                                 .seed = seed});
    }
  }
}

/// NCCL scales each input of an average, and rounds each step, where 3^6 has too many bits.
bool nccl_rounds(dtype type, reduce_op op, int ranks) {
  if (op == reduce_op::product) return ranks > 5 && size_of(type) == 2;
  return op == reduce_op::average && (is_float(type) || is_complex(type)) &&
         !std::has_single_bit(static_cast<unsigned>(ranks));
}

/// NCCL reduces booleans as bytes, and complex numbers as pairs of floats.
bool nccl_has(dtype type, reduce_op op) {
  if (type == dtype::boolean) return op != reduce_op::bit_xor;
  return !is_bitwise(op) && !is_indexed(type) && type != dtype::int16 && type != dtype::uint16;
}

step expect_no_reduction(communicator world, dtype type, reduce_op op) {
  const trial t(world, {.kind = op_kind::all_reduce, .count = 1, .type = type, .opts = {.op = op}});
  const error e = co_await outcome_of(t.operation());
  EXPECT_ERROR(e, errc::unsupported,
               fmt::format("{} cannot be reduced with {}", to_string(type), to_string(op)));
}

SCENARIO(every_dtype_and_reduction) {
  std::uint64_t seed = 0;
  for (const dtype type : reducible_dtypes) {
    for (const reduce_op op : reductions) {
      if (!has_reduction(type, op) || (staging_on_gpu && !nccl_has(type, op))) {
        co_await expect_no_reduction(world, type, op);
        continue;
      }
      if (staging_on_gpu && nccl_rounds(type, op, world.size())) continue;
      for (const op_kind kind : reduction_kinds) {
        // The integers share their bitwise kernels, so one kind is enough for each.
        if (is_bitwise(op) && kind != reduction_kinds[static_cast<std::size_t>(type) % 3]) continue;
        ++seed;
        co_await run_trial(world, {.kind = kind,
                                   .count = seed % 2 == 0 ? 3U : 1021U,
                                   .type = type,
                                   .opts = {.op = op},
                                   .root = world.size() - 1,
                                   .in_place = seed % 4 < 2,
                                   .misalignment = seed % 5,
                                   .seed = seed});
      }
    }
  }
}

/// The widest elements stay whole across frames and segments, and in both of Gloo's algorithms.
SCENARIO(large_counts_of_wide_elements) {
  const auto ranks = static_cast<std::size_t>(world.size());
  for (std::uint64_t seed = 0; const op_kind kind : reduction_kinds) {
    ++seed;
    const bool picks = kind == op_kind::reduce && !staging_on_gpu;
    const reduce_op adding = staging_on_gpu ? reduce_op::sum : reduce_op::average;
    co_await run_trial(world, {.kind = kind,
                               .count = kind == op_kind::reduce_scatter ? 20011 / ranks : 20011,
                               .type = picks ? dtype::indexed_float64 : dtype::complex128,
                               .opts = {.op = picks ? reduce_op::max : adding},
                               .in_place = seed == 1,
                               .misalignment = 4 * seed,
                               .seed = seed});
  }
}

HOST_SCENARIO(an_indexed_maximum_has_the_lowest_index_of_its_value) {
  const int rank = world.rank();
  const int last = world.size() - 1;
  const std::array<indexed<float>, 3> own{
      {{static_cast<float>(rank), 10 * rank}, {1, -rank}, {rank == last ? NAN : INFINITY, rank}}};
  std::array<indexed<float>, 3> best{};
  co_await world.all_reduce(own, best, {.op = reduce_op::max});
  EXPECT(best[0].value == static_cast<float>(last) && best[0].index == 10 * last);
  EXPECT(best[1].value == 1 && best[1].index == -last);
  EXPECT(std::isnan(best[2].value) && best[2].index == last);
}

/// Whatever the stages of an algorithm, it divides once.
HOST_SCENARIO(large_averages) {
  for (const dtype type : std::array{dtype::int8, dtype::int64, dtype::float32}) {
    co_await run_trial(world, {.kind = op_kind::all_reduce,
                               .count = 200003 / size_of(type),
                               .type = type,
                               .opts = {.op = reduce_op::average}});
  }
}

SCENARIO(dtypes_that_only_move) {
  for (const dtype type :
       std::array{dtype::float8_e4m3, dtype::float8_e5m2, dtype::float8_e4m3fnuz,
                  dtype::float8_e5m2fnuz, dtype::float8_e8m0, dtype::float4_e2m1x2}) {
    for (const op_kind kind : data_collectives) {
      const trial t(world, {.kind = kind, .count = 33, .type = type});
      const error e = co_await outcome_of(t.operation());
      if (is_reduction(kind)) {
        EXPECT_ERROR(e, errc::unsupported, to_string(type));
      } else {
        EXPECT_IN(e.message(), !e);
        t.verify();
      }
    }
  }
}

HOST_SCENARIO(reproducible_is_the_fold_in_rank_order) {
  for (const dtype type : std::array{dtype::float32, dtype::float64, dtype::bfloat16}) {
    for (const std::size_t count : std::array<std::size_t, 3>{5, 3001, 70001}) {
      for (const op_kind kind : reduction_kinds) {
        if (count > 3001 && (type != dtype::float32 || kind == op_kind::reduce_scatter)) continue;
        co_await run_trial(world,
                           {.kind = kind,
                            .count = count,
                            .type = type,
                            .opts = {.op = count == 5 ? reduce_op::product : reduce_op::average,
                                     .reproducible = true},
                            .generate = rough_floats});
      }
    }
  }
}

SCENARIO(all_ranks_get_the_same_bits) {
  const auto rank = static_cast<std::uint64_t>(world.rank());
  for (const std::size_t count : std::array<std::size_t, 3>{5, 3001, 70001}) {
    for (const bool with_nans : std::array{false, true}) {
      bytes mine =
          with_nans ? random_bytes(4 * count, rank) : rough_floats(dtype::float32, count, rank);
      co_await world.all_reduce(view_of(mine, dtype::float32), view_of(mine, dtype::float32));
      bytes rank_zeros = mine;
      co_await world.broadcast(rank_zeros, 0);
      EXPECT(mine == rank_zeros);
    }
  }
}

/// At 2048 these are 2 or more apart, so a sum that is rounded at each step loses every 1.
HOST_SCENARIO(half_floats_are_rounded_once) {
  for (const dtype type : std::array{dtype::float16, dtype::bfloat16}) {
    const double big = type == dtype::float16 ? 2048 : 256;
    for (const std::size_t count : std::array<std::size_t, 2>{9, 600001}) {
      if (count > 9 && type == dtype::float16) continue;
      const bytes one = to_floats(type, std::array{world.rank() == 0 ? big : 1.0});
      const bytes sum = to_floats(type, std::array{big + world.size() - 1});
      std::vector<std::uint16_t> data(count,
                                      std::bit_cast<std::uint16_t>(std::array{one[0], one[1]}));
      const tensor_view view(data.data(), type, shape(count));
      co_await world.all_reduce(view, view);
      EXPECT(data == std::vector(count, std::bit_cast<std::uint16_t>(std::array{sum[0], sum[1]})));
    }
  }
}

HOST_SCENARIO(min_and_max_keep_nan) {
  const auto ranks = static_cast<std::size_t>(world.size());
  for (const dtype type :
       std::array{dtype::float16, dtype::bfloat16, dtype::float32, dtype::float64}) {
    for (const reduce_op op : std::array{reduce_op::min, reduce_op::max}) {
      std::vector<double> values(ranks + 1, world.rank());
      values[static_cast<std::size_t>(world.rank())] = NAN;
      bytes data = to_floats(type, values);
      co_await world.all_reduce(view_of(data, type), view_of(data, type), {.op = op});
      for (std::size_t i = 0; i < ranks; ++i) EXPECT(std::isnan(float_at(type, data, i)));
      EXPECT(float_at(type, data, ranks) == (op == reduce_op::min ? 0 : world.size() - 1));
    }
  }
}

SCENARIO(integers_wrap_and_their_average_truncates) {
  std::array average{world.rank() == 0 ? 1 - 3 * world.size() : 0};
  co_await world.all_reduce(average, average, {.op = reduce_op::average});
  EXPECT(average[0] == -2);
  std::array<std::int8_t, 1> sum{static_cast<std::int8_t>(world.rank() == 0 ? 127 : 1)};
  co_await world.all_reduce(sum, sum);
  EXPECT(sum[0] == (world.size() == 1 ? 127 : -130 + world.size()));
}

NAMED_SCENARIO(more_than_two_gibibytes) {
  const std::size_t count = (std::size_t{1} << 31U) + 4099;
  const tensor data(dtype::uint8, shape(count));
  const std::span<std::uint8_t> values = data.as<std::uint8_t>();
  const auto pattern = [](std::size_t i, int factor) {
    return static_cast<std::uint8_t>(static_cast<int>(i % 251) * factor);
  };
  const auto holds = [&](int factor) {
    std::size_t wrong = 0;
    for (std::size_t i = 0; i < count; ++i) wrong += values[i] != pattern(i, factor) ? 1U : 0U;
    return wrong == 0;
  };
  for (std::size_t i = 0; i < count; ++i) values[i] = pattern(i, world.rank() + 1);

  const int total = world.size() * (world.size() + 1) / 2;
  co_await world.all_reduce(data, data);
  EXPECT(holds(total));

  if (world.rank() != 0) std::memset(values.data(), 0, count);
  co_await world.broadcast(data, 0);
  EXPECT(holds(total));

  if (world.rank() == 1) std::memset(values.data(), 0, count);
  if (world.rank() == 0) co_await world.send(data, 1);
  if (world.rank() == 1) co_await world.recv(data, 0);
  EXPECT(holds(total));
}

}  // namespace
}  // namespace convene::test
