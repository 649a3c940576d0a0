// Ranks that do not make the same call: contract rule 6.

#include <algorithm>

#include "contract/trial.hpp"

namespace convene::test {
namespace {

SCENARIO(one_ranks_bad_argument_fails_all) {
  const int culprit = world.size() - 1;
  for (const bool culprit_is_late : std::array{false, true}) {
    if ((world.rank() == culprit) == culprit_is_late) co_await pause(5ms);
    const std::vector<float> in(12, 1);
    std::vector<float> out(world.rank() == culprit ? 11 : 12, -1);
    const error e = co_await outcome_of(world.all_reduce(in, out));
    EXPECT_ERROR(e, errc::invalid_argument, "the input has 12 elements, but the output has 11");
    EXPECT(names_only(e, culprit));
    if (world.rank() == culprit) EXPECT(out == std::vector<float>(11, -1));
    co_await expect_usable(world);
  }
}

/// Expects that some rank's call reports the mismatch, and that the lane is then broken on all.
/// Returns the cause.
asio::awaitable<error> expect_mismatch(communicator world, communicator lane, error e) {
  const std::vector<int> reported = co_await collect(world, e ? 1 : 0);
  EXPECT(std::ranges::count(reported, 1) > 0);
  const error cause = co_await lane.failed();
  EXPECT_ERROR(cause, errc::mismatch, ", but rank");
  EXPECT(cause.ranks().size() == 2);
  if (e) EXPECT_ERROR(e, errc::mismatch, cause.message());
  const error later = co_await outcome_of(lane.barrier());
  EXPECT_ERROR(later, errc::mismatch, cause.message());
  co_return cause;
}

struct described_call {
  trial_settings settings;
  std::string text;
};

/// Rank r makes `calls[r]`.
step expect_both_sides(communicator world, std::vector<described_call> calls) {
  const communicator lane = world.lane(0);
  trial t(lane, calls[static_cast<std::size_t>(world.rank())].settings);
  const error e = co_await outcome_of(t.operation());
  t.reuse();
  const error cause = co_await expect_mismatch(world, lane, e);
  const auto side = [&](int rank) {
    std::string text = calls.at(static_cast<std::size_t>(rank)).text;
    if (staging_on_gpu) text.insert(std::min(text.find(" with root"), text.size()), " on a GPU");
    return fmt::format("rank {} called {}", rank, text);
  };
  EXPECT_IN(cause.message(),
            cause.message() == side(cause.ranks()[0]) + ", but " + side(cause.ranks()[1]));
  t.verify();
}

std::vector<std::pair<described_call, described_call>> differing_calls() {
  using enum op_kind;
  const described_call usual{{all_reduce, 8}, "all_reduce(sum) of 8 int32"};
  return {
      {usual, {{all_reduce, 0}, "all_reduce(sum) of 0 int32"}},
      {usual, {{all_reduce, 9}, "all_reduce(sum) of 9 int32"}},
      {usual, {{all_reduce, 8, dtype::float32}, "all_reduce(sum) of 8 float32"}},
      {usual, {{all_reduce, 8, dtype::int32, {reduce_op::max}}, "all_reduce(max) of 8 int32"}},
      {usual,
       {{all_reduce, 8, dtype::int32, {.reproducible = true}},
        "all_reduce(sum, reproducible) of 8 int32"}},
      {usual, {{all_gather, 8}, "all_gather of 8 int32"}},
      {usual, {{reduce, 8}, "reduce(sum) of 8 int32 with root 0"}},
      {{{gather, 8}, "gather of 8 int32 with root 0"},
       {{scatter, 8}, "scatter of 8 int32 with root 0"}},
      {{{broadcast, 0}, "broadcast of 0 int32 with root 0"},
       {{broadcast, 8}, "broadcast of 8 int32 with root 0"}},
      // These sizes pick different algorithms.
      {usual, {{all_reduce, 100000}, "all_reduce(sum) of 100000 int32"}},
      {{{broadcast, 100000}, "broadcast of 100000 int32 with root 0"},
       {{broadcast, 1}, "broadcast of 1 int32 with root 0"}},
      {{{reduce_scatter, 20000}, "reduce_scatter(sum) of 20000 int32"},
       {{reduce_scatter, 2}, "reduce_scatter(sum) of 2 int32"}},
  };
}

SCENARIO(a_mismatch_names_both_sides) {
  const auto size = static_cast<std::size_t>(world.size());
  if (size == 1) co_return;
  for (const auto& [usual, odd] : differing_calls()) {
    if (staging_on_gpu && odd.settings.opts.reproducible) continue;
    for (const std::size_t culprit : std::array{std::size_t{0}, size - 1}) {
      std::vector calls(size, usual);
      calls[culprit] = odd;
      co_await expect_both_sides(world, calls);
    }
  }
}

SCENARIO(every_rank_is_the_root_or_none_is) {
  if (world.size() == 1) co_return;
  using enum op_kind;
  for (const op_kind kind : std::array{broadcast, gather, scatter, reduce}) {
    for (const int variant : std::array{0, 1, 2, 3}) {
      const std::size_t count = variant < 2 ? 3 : 20000;
      std::vector<described_call> calls;
      for (int rank = 0; rank < world.size(); ++rank) {
        const int root = (rank + variant % 2) % world.size();
        calls.push_back({{.kind = kind, .count = count, .root = root},
                         fmt::format("{}{} of {} int32 with root {}", to_string(kind),
                                     kind == reduce ? "(sum)" : "", count, root)});
      }
      co_await expect_both_sides(world, calls);
    }
  }
}

SCENARIO(a_mismatch_breaks_a_world_too) {
  if (world.size() == 1) co_return;
  std::vector<float> data(8);
  const auto call = world.rank() == 0 ? world.barrier() : world.all_reduce(data, data);
  const error e = co_await outcome_of(call);
  EXPECT_ERROR(e, errc::mismatch, "rank 0 called barrier, but rank");
  const error later = co_await outcome_of(world.send(data, 0));
  EXPECT_ERROR(later, errc::mismatch, "called all_reduce(sum) of 8 float32");
  co_await expect_usable(co_await world.shrink());
}

SCENARIO(different_uneven_counts_are_a_mismatch) {
  if (world.size() == 1) co_return;
  using counts = std::array<std::size_t, 2>;
  for (const counts c : std::array{counts{2, 3}, counts{0, 3}, counts{3, 0}, counts{100000, 2}}) {
    std::vector<std::size_t> send_counts(static_cast<std::size_t>(world.size()), 2);
    std::vector<std::size_t> recv_counts = send_counts;
    if (world.rank() == 0) send_counts[1] = c[0];
    if (world.rank() == 1) recv_counts[0] = c[1];
    const std::vector<int> in(2 * send_counts.size() - 2 + send_counts[1]);
    std::vector<int> out(2 * recv_counts.size() - 2 + recv_counts[0]);
    const communicator lane = world.lane(0);
    const error e = co_await outcome_of(lane.all_to_all_v(in, out, send_counts, recv_counts));
    if (world.rank() == 1) EXPECT(e);
    const error cause = co_await expect_mismatch(world, lane, e);
    EXPECT_ERROR(cause, errc::mismatch,
                 fmt::format("rank 0 sends {} int32{}, but rank 1 expects {} int32", c[0],
                             staging_on_gpu ? " on a GPU" : "", c[1]));
  }
}

SCENARIO(a_mismatched_receive_fails_alone) {
  using counts = std::array<std::size_t, 2>;
  for (const counts c : std::array{counts{4, 3}, counts{3, 4}, counts{0, 8}, counts{100000, 99999},
                                   counts{99999, 100000}}) {
    const std::vector<int> sent(c[0]);
    std::vector<int> received(c[1], -1);
    const pending<> sending = world.send(sent, next_rank(world), eager);
    const error e = co_await outcome_of(world.recv(received, previous_rank(world)));
    EXPECT_ERROR(e, errc::mismatch, fmt::format("sends {} int32", c[0]));
    EXPECT_ERROR(e, errc::mismatch, fmt::format("expects {} int32", c[1]));
    EXPECT(received == std::vector(c[1], -1));
    // A small send has completed before it meets its receive.
    const error sender = co_await outcome_of(sending.wait());
    if (c[0] > 4) EXPECT_ERROR(sender, errc::mismatch, fmt::format("expects {} int32", c[1]));
    co_await expect_usable(world);
  }
}

}  // namespace
}  // namespace convene::test
