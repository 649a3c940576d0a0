// `all_to_all_rows`.

#include <convene/all_to_all_rows.hpp>

#include "transfer/samples.hpp"

namespace convene::test {
namespace {

using row_counts = std::vector<std::size_t>;

/// What every rank sends to every other.
struct routing {
  dtype type;
  shape row;
  int (*count)(int from, int to);

  /// The rows between `rank` and each rank in turn, on the host, and their counts.
  received_rows rows_of(int rank, int size, bool sent) const {
    received_rows made;
    bytes joined;
    std::vector<std::size_t> extents(1);
    extents.insert(extents.end(), row.begin(), row.end());
    for (int peer = 0; peer < size; ++peer) {
      const int from = sent ? rank : peer;
      const int to = sent ? peer : rank;
      const auto rows = static_cast<std::size_t>(count(from, to));
      const int seed = 1024 * from + to;
      const bytes part =
          random_bytes(rows * row.elements() * size_of(type), static_cast<std::uint64_t>(seed));
      joined.insert(joined.end(), part.begin(), part.end());
      made.counts.push_back(rows);
      extents[0] += rows;
    }
    made.rows = tensor_of(std::move(joined), type, shape(extents));
    return made;
  }
};

step expect_round_trip(communicator world, routing way) {
  const device home = home_of(world);
  const received_rows sent = way.rows_of(world.rank(), world.size(), true);
  const received_rows due = way.rows_of(world.rank(), world.size(), false);
  const tensor in = placed(home, sent.rows);
  const received_rows got = co_await all_to_all_rows(world, in, sent.counts);
  EXPECT(got.counts == due.counts && holds(home, got.rows, due.rows) && holds(home, in, sent.rows));

  // It takes one place in the order, and copies the counts.
  const pending<received_rows> returning =
      all_to_all_rows(world, got.rows, row_counts(got.counts), eager);
  co_await world.barrier();
  const auto [back, counts] = co_await returning.wait();
  EXPECT(counts == sent.counts && holds(home, back, sent.rows));
}

SCENARIO(rows_go_to_their_ranks_and_back) {
  const auto uneven = [](int from, int to) { return (from + 2 * to + 1) % 4; };
  const auto only_to_first = [](int from, int to) { return to == 0 && from < 2 ? 70 : 0; };
  const auto none = [](int /*from*/, int /*to*/) { return 0; };
  const std::array<routing, 5> ways{{{dtype::bfloat16, shape(2, 3), uneven},
                                     {dtype::complex128, shape(), uneven},
                                     {dtype::uint8, shape(4099), only_to_first},
                                     {dtype::float32, shape(3, 0), uneven},
                                     {dtype::uint8, shape(5), none}}};
  for (const routing& way : ways) co_await expect_round_trip(world, way);
}

GPU_SCENARIO(rows_wait_for_their_producer) {
  const device gpu = gpu_of(world);
  const row_counts counts(static_cast<std::size_t>(world.size()), 10);
  const tensor produced = filled(7, gpu, 10 * counts.size());
  const tensor in = filled(0, gpu, produced.size());
  co_await expect_gpus_usable(world);  // Otherwise NCCL's setup would outlast the stall.
  test_stream stream(gpu);
  stream.stall(10ms);
  stream.copy(in, produced);
  const received_rows got = co_await all_to_all_rows(world, in, counts, {.stream = stream});
  EXPECT(got.counts == counts && value_of(got.rows) == 7);
}

struct faulty_rows {
  shape extents;
  dtype type;
  row_counts counts;
  errc code;
  const char* text;
};

SCENARIO(rows_are_checked_and_compared) {
  const auto size = static_cast<std::size_t>(world.size());
  const faulty_rows usual{shape(size, 2, 3), dtype::int32, row_counts(size, 1), {}, ""};
  constexpr errc invalid = errc::invalid_argument;
  std::vector<faulty_rows> faults{
      {shape(), usual.type, usual.counts, invalid, "scalar"},
      {usual.extents, usual.type, row_counts(size + 1), invalid, "entries, but there are"},
      {usual.extents, usual.type, row_counts(size), invalid, "add up to 0, but the input has"},
      {usual.extents, usual.type, row_counts(size, SIZE_MAX), invalid, "add up to"}};
  if (size > 1) {
    faults.push_back({shape(size, 3, 2), usual.type, usual.counts, errc::mismatch, "[3, 2]"});
    faults.push_back({shape(0, 6), usual.type, row_counts(size), errc::mismatch, "shape [6]"});
    faults.push_back({usual.extents, dtype::float32, usual.counts, errc::mismatch, "float32"});
  }
  for (std::uint64_t id = 0; const faulty_rows& fault : faults) {
    const communicator lane = world.lane(id++);
    const faulty_rows& own = world.rank() == last_rank(world) ? fault : usual;
    const tensor in(own.type, own.extents, home_of(world));
    const auto [e, got] = co_await all_to_all_rows(lane, in, own.counts, asio::as_tuple);
    EXPECT_ERROR(e, fault.code, fault.text);
    EXPECT_IN(e.message(), std::ranges::count(e.ranks(), last_rank(world)) == 1);
    EXPECT(got.rows.empty() && got.counts.empty());
    const error next = co_await outcome_of(lane.barrier());
    EXPECT_IN(next.message(), fault.code == errc::mismatch ? next == errc::mismatch : !next);
    co_await world.barrier();
  }
}

/// Rows with no elements take no memory, so a rank can send any number of them.
SCENARIO(too_many_rows_fail_only_their_exchange) {
  if (world.size() == 1) co_return;
  row_counts counts(static_cast<std::size_t>(world.size()));
  counts[0] = shape::max_elements;
  const tensor in(dtype::int8, shape(counts[0], 0), home_of(world));
  const auto [e, got] = co_await all_to_all_rows(world, in, counts, asio::as_tuple);
  EXPECT_ERROR(e, errc::limit_exceeded, "too many for one tensor");
  EXPECT(names_only(e, 0));
  co_await expect_usable(world);
}

SCENARIO(rows_end_early_like_any_collective) {
  if (world.size() == 1) co_return;
  const int late = last_rank(world);
  const row_counts counts(static_cast<std::size_t>(world.size()), 1);
  const tensor in(dtype::int32, shape(world.size(), 3), home_of(world));
  for (const bool by_timeout : std::array{false, true}) {
    const early_end ending(0, world.rank() == 0, by_timeout);
    if (world.rank() == late) co_await report_to(world, late);
    const auto [e, got] = co_await all_to_all_rows(world, in, counts, ending.opts, ending.token());
    if (world.rank() != late) co_await report_to(world, late);
    EXPECT_ERROR(e, by_timeout ? errc::timed_out : errc::cancelled, "all_to_all_rows: ");
    EXPECT(got.rows.empty() && got.counts.empty());
    co_await expect_usable(world);
  }
}

}  // namespace
}  // namespace convene::test
