#include <random>

#include <convene/reshard.hpp>

#include "transfer/scattered.hpp"

namespace convene::test {
namespace {

struct corner_and_shape {
  std::vector<std::size_t> offset;
  std::vector<std::size_t> extents;
};

/// The elements of a box of the tensor whose every int64 is `base` plus its own index.
bytes elements_in(const corner_and_shape& box, const shape& global, std::size_t base) {
  std::vector<std::size_t> values{0};
  for (std::size_t d = 0; d < global.dimensions(); ++d) {
    std::vector<std::size_t> finer(values.size() * box.extents[d]);
    for (std::size_t i = 0; i < finer.size(); ++i)
      finer[i] = values[i / box.extents[d]] * global[d] + box.offset[d] + i % box.extents[d];
    values = std::move(finer);
  }
  for (std::size_t& value : values) value += base;
  const auto raw = std::as_bytes(std::span(values));
  return {raw.begin(), raw.end()};
}

/// One rank's part of a random resharding. All ranks draw the same numbers.
class random_resharding {
 public:
  random_resharding(communicator world, std::uint64_t seed, const std::vector<shape>& globals)
      : world_(std::move(world)), random_(seed) {
    for (std::size_t t = 0; t < globals.size(); ++t) {
      const shape& global = globals[t];
      const corner_and_shape whole{std::vector<std::size_t>(global.dimensions()),
                                   {global.begin(), global.end()}};
      std::vector<corner_and_shape> held{whole};
      for (int cuts = 0; cuts < 4 && global.dimensions() > 0; ++cuts)
        held.push_back(cut(held[random_() % held.size()]));
      held.push_back(held[random_() % held.size()]);  // A replica.
      held.push_back(any_part_of(whole));
      for (const corner_and_shape& box : held) add(t, global, box, false);
      for (int i = 0; i < 3; ++i) add(t, global, i == 0 ? whole : any_part_of(whole), true);
    }
  }

  bool is_done() const {
    return std::ranges::all_of(boxes_, [](const auto& box) { return box.first.has(box.second); });
  }
  bool spares_gaps() const {
    return std::ranges::all_of(boxes_, [](const auto& box) { return box.first.spares_gaps(); });
  }

  shards have;
  shards want;

 private:
  /// Cuts `box` in two, and returns the second part. Either may be empty.
  corner_and_shape cut(corner_and_shape& box) {
    corner_and_shape second = box;
    const std::size_t d = random_() % box.extents.size();
    box.extents[d] = random_() % (box.extents[d] + 1);
    second.offset[d] += box.extents[d];
    second.extents[d] -= box.extents[d];
    return second;
  }

  corner_and_shape any_part_of(corner_and_shape box) {
    if (box.extents.empty()) return box;
    cut(box);
    return cut(box);
  }

  void add(std::size_t tensor, const shape& global, const corner_and_shape& box, bool is_wanted) {
    const std::uint64_t dice = random_();
    if (std::cmp_not_equal(dice % static_cast<std::uint64_t>(world_.size()), world_.rank())) return;
    bytes elements = elements_in(box, global, tensor << 32U);
    scattered local(world_, dtype::int64, shape(box.extents),
                    mix(dice) & ~std::uint64_t{staging_on_gpu ? 1U : 0U},
                    is_wanted ? bytes() : elements);
    (is_wanted ? want : have).add(std::to_string(tensor), local.view(), global, shape(box.offset));
    boxes_.emplace_back(std::move(local), std::move(elements));
  }

  communicator world_;
  std::mt19937_64 random_;
  std::vector<std::pair<scattered, bytes>> boxes_;
};

SCENARIO(any_layout_of_boxes_becomes_any_other) {
  for (std::uint64_t seed = 0; seed < 5; ++seed) {
    std::vector<shape> globals{shape(9, 7), shape(), shape(4, 5, 6), shape(30), shape(3, 0)};
    if (seed == 0) globals.emplace_back(12, 3000);
    const random_resharding r(world, seed + 10 * static_cast<std::uint64_t>(world.size()), globals);
    co_await reshard(world, r.have, r.want, {.tag = static_cast<std::uint32_t>(world.rank())});
    EXPECT_IN(std::to_string(seed), r.is_done());
  }
  co_await reshard(world, shards(), shards());
}

HOST_SCENARIO(each_wanted_element_crosses_once_and_replicas_share_the_load) {
  // What a backend moves is not counted.
  const std::string link = world.transport(next_rank(world));
  if (world.size() < 3 || link == "barrier" || link == "ordered") co_return;
  const tensor weights(dtype::uint8, shape(1200, 1000));
  shards have;
  shards want;
  if (world.rank() < 2) have.add("w", weights);
  if (world.rank() > 0 && world.rank() < 3)
    want.add("w", weights);  // Rank 1 has it in place already.
  const std::uint64_t before = world.counters().bytes_sent;
  co_await reshard(world, have, want);
  const std::uint64_t sent = world.counters().bytes_sent - before;
  EXPECT_IN(std::to_string(sent), sent / 10'000 == (world.rank() < 2 ? 60 : 0));
}

SCENARIO(a_bad_resharding_fails_every_rank_before_any_write) {
  const auto size = static_cast<std::size_t>(world.size());
  const auto rank = static_cast<std::size_t>(world.rank());
  const bool is_last = world.rank() == last_rank(world);
  const scattered row(world, dtype::int32, shape(1, 6), 1, random_bytes(24, 1));
  const scattered column(world, dtype::int32, shape(size, 2), 2);
  const scattered extra(world, dtype::int32, shape(2, 6), 3);
  const scattered floats(world, dtype::float32, shape(1, 6), 4);
  struct fault {
    errc code;
    std::string text;
    shards have;
    shards want;
  };
  std::vector<fault> faults;
  const auto add = [&](errc code, std::string text) -> fault& {
    fault& f = faults.emplace_back(fault{code, std::move(text), {}, {}});
    f.have.add("w", row.view(), shape(size + 1, 6), shape(rank, 0));
    f.want.add("w", column.view(), shape(size + 1, 6), shape(0, 3));
    return f;
  };
  const auto on_last = [&](shards& to, const char* name, const auto& view, const shape& global,
                           const shape& offset) {
    if (is_last) to.add(name, view, global, offset);
  };
  const shape global(size + 1, 6);
  on_last(add(errc::mismatch,
              fmt::format("[{}:{}, 0:6] of \"w\" are wanted, but no rank", size, size + 1))
              .want,
          "w", extra.view(), global, shape(size - 1, 0));
  on_last(add(errc::mismatch, "[0:2, 0:6] of \"v\"").want, "v", extra.view(), shape(2, 6),
          shape(0, 0));
  on_last(add(errc::mismatch, "\"w\" as int32").have, "w", floats.view(), global, shape(size, 0));
  on_last(add(errc::mismatch, "it as int32 [99, 6]").want, "w", extra.view(), shape(99, 6),
          shape(0, 0));
  on_last(add(errc::invalid_argument, "\"v\" is read-only").want, "v",
          const_strided_view(extra.view()), global, shape(0, 0));
  on_last(add(errc::invalid_argument, "\"v\" has elements that share").want, "v",
          blocks(extra.view(), {0, 0}), global, shape(0, 0));
  on_last(add(errc::invalid_argument, R"("v" overlaps the held box of "w")").want, "v",
          slice(row.view(), 1, 2, 4), global, shape(0, 0));
  for (const fault& f : faults) {
    const error e = co_await outcome_of(reshard(world, f.have, f.want));
    EXPECT_ERROR(e, f.code, f.text);
    EXPECT(column.has({}) && extra.has({}));
  }
  const error outside =
      thrown_by([&] { shards().add("w", extra.view(), shape(3, 6), shape(2, 0)); });
  EXPECT_ERROR(outside, errc::invalid_argument,
               "add \"w\": a box of shape [2, 6] at offset [2, 0]");
  const error flat = thrown_by([&] { shards().add("w", extra.view(), shape(3, 6), shape(0)); });
  EXPECT_ERROR(flat, errc::invalid_argument, "is not within the global shape [3, 6]");
  co_await expect_usable(world);
}

GPU_SCENARIO(a_source_that_cannot_copy_its_part_fails_every_rank_before_any_write) {
  const shape global(70'000, 3, 2);
  const tensor small = filled(world.rank() == 0 ? 7 : 0, gpu_of(world), 4);
  shards have;
  shards want;
  (world.rank() == 0 ? have : want).add("small", small);
  if (world.rank() == last_rank(world)) have.add("w", tensor(dtype::uint8, global, gpu_of(world)));
  if (world.rank() == 0)
    want.add("w", tensor(dtype::uint8, shape(70'000, 2, 1), gpu_of(world)), global, shape(0, 0, 0));
  const error e = co_await outcome_of(reshard(world, have, want));
  EXPECT_ERROR(e, errc::unsupported, "a part of \"w\" is on a GPU");
  EXPECT(value_of(small) == (world.rank() == 0 ? 7 : 0));
  co_await expect_gpus_usable(world);
}

SCENARIO(a_cancelled_resharding_spares_the_gaps) {
  for (int round = 0; round < 5; ++round) {
    const std::vector<shape> globals{shape(9, 7), shape(8, 2000)};
    const random_resharding r(world, static_cast<std::uint64_t>(round), globals);
    co_await world.barrier();
    const early_end end(round, world.rank() == round % world.size(), false);
    const auto [e] = co_await reshard(world, r.have, r.want, end.token());
    EXPECT_IN(e.message(), e ? e == errc::cancelled && r.spares_gaps() : r.is_done());
  }
  co_await expect_usable(world);
}

}  // namespace
}  // namespace convene::test
