// Bad arguments, mismatches, cancellation, timeouts and leaving.

#include <deque>

#include <asio/cancel_after.hpp>

#include "contract/trial.hpp"

namespace convene::test {
namespace {

bool names_only(const error& e, int rank) { return e.ranks().size() == 1 && e.ranks()[0] == rank; }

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

/// A rank may succeed before it hears of the mismatch, but then fails the next collective.
step expect_mismatch(communicator world, error e, std::string_view one_side,
                     std::string_view other_side) {
  if (!e) e = co_await outcome_of(world.barrier());
  EXPECT_ERROR(e, errc::mismatch, one_side);
  EXPECT_ERROR(e, errc::mismatch, other_side);
  const error later = co_await outcome_of(world.barrier());
  EXPECT_ERROR(later, errc::mismatch, one_side);
}

SCENARIO(different_counts_are_a_mismatch) {
  if (world.size() == 1) co_return;
  std::vector<float> data(world.rank() == 0 ? 0 : 8);
  const error e = co_await outcome_of(world.all_reduce(data, data));
  EXPECT(e);
  co_await expect_mismatch(world, e, "rank 0 called all_reduce(sum) of 0 float32", "of 8 float32");
}

SCENARIO(different_dtypes_are_a_mismatch) {
  if (world.size() == 1) co_return;
  bytes data(8);
  const tensor_view view = view_of(data, world.rank() == 0 ? dtype::int32 : dtype::float32);
  const error e = co_await outcome_of(world.all_reduce(view, view));
  EXPECT(e);
  co_await expect_mismatch(world, e, "2 int32", "2 float32");
}

SCENARIO(no_root_is_a_mismatch) {
  if (world.size() == 1) co_return;
  std::array data{0};
  const error e = co_await outcome_of(world.broadcast(data, next_rank(world)));
  EXPECT(e);
  co_await expect_mismatch(world, e, "called broadcast of 1 int32 with root", ", but rank");
}

SCENARIO(different_uneven_counts_are_a_mismatch) {
  if (world.size() == 1) co_return;
  const std::vector<std::size_t> send_counts(static_cast<std::size_t>(world.size()), 2);
  std::vector<std::size_t> recv_counts = send_counts;
  if (world.rank() == 1) recv_counts[0] = 3;
  const std::vector<int> in(2 * send_counts.size());
  std::vector<int> out(in.size() + recv_counts[0] - 2);
  const error e = co_await outcome_of(world.all_to_all_v(in, out, send_counts, recv_counts));
  co_await expect_mismatch(world, e, "rank 0 sends 2 int32", "rank 1 expects 3 int32");
}

SCENARIO(a_mismatched_receive_fails_alone) {
  for (const std::size_t count : std::array<std::size_t, 2>{4, 100000}) {
    const std::vector<int> sent(count);
    std::vector<int> received(count - 1, -1);
    const pending<> sending = world.send(sent, next_rank(world), eager);
    const error e = co_await outcome_of(world.recv(received, previous_rank(world)));
    EXPECT_ERROR(e, errc::mismatch, fmt::format("sends {} int32", count));
    EXPECT(received == std::vector(count - 1, -1));
    const error sender = co_await outcome_of(sending.wait());
    if (count > 4) EXPECT_ERROR(sender, errc::mismatch, "expects 99999 int32");
    co_await expect_usable(world);
  }
}

SCENARIO(a_timeout_names_the_absent_rank) {
  if (world.size() == 1) co_return;
  const int absent = world.size() - 1;
  for (const std::size_t count : std::array<std::size_t, 2>{1, 200001}) {
    trial t(world, {.kind = op_kind::all_reduce,
                    .count = count,
                    .opts = {.timeout = world.rank() == 0 ? 20ms : forever}});
    if (world.rank() == absent) co_await world.recv({}, 0);
    const error e = co_await outcome_of(t.operation());
    if (world.rank() == 0) co_await world.send({}, absent);
    EXPECT_ERROR(e, errc::timed_out, "all_reduce: rank 0 timed out after 20 ms, waiting for rank");
    EXPECT(!e.ranks().empty() && e.ranks().front() != 0 && e.ranks().back() == absent);
    t.reuse();
    co_await expect_usable(world);
    t.verify();
  }
}

/// Whatever the moment, a rank has the right result or an error, and its buffers are its own again.
SCENARIO(cancelling_races_completion) {
  std::deque<trial> ended;
  for (std::uint64_t i = 0; i < 120; ++i) {
    const std::uint64_t dice = mix(i);
    const trial_settings settings{.kind = data_collectives[dice % data_collectives.size()],
                                  .count = i % 3 == 0 ? 30011U : 5U,
                                  .in_place = i % 2 == 0,
                                  .seed = i};
    trial& t = ended.emplace_back(world, settings);
    const std::uint64_t own_dice = mix(dice + static_cast<std::uint64_t>(world.rank()));
    const auto delay = own_dice % 3 == 0 ? std::chrono::microseconds(own_dice % 400) : 1h;
    const auto [e] = co_await t.operation()(asio::cancel_after(delay, asio::as_tuple));
    if (e) {
      EXPECT_ERROR(e, errc::cancelled, "cancelled by rank");
    } else {
      t.verify();
    }
    t.reuse();
    if (i % 2 == 0) ended.pop_back();  // Freed, for AddressSanitizer to watch.
  }
  co_await expect_usable(world);
  for (const trial& t : ended) t.verify();
}

SCENARIO(dropping_a_pending_frees_its_buffers) {
  if (world.size() == 1) co_return;
  for (const std::size_t count : std::array<std::size_t, 2>{2, 400001}) {
    if (world.rank() == 0) {
      {
        std::vector<int> data(count);
        const pending<> dropped = world.all_reduce(data, data, eager);
      }
      co_await world.send({}, 1);
    } else {
      if (world.rank() == 1) co_await world.recv({}, 0);
      std::vector<int> data(count);
      const error e = co_await outcome_of(world.all_reduce(data, data));
      if (world.rank() == 1) EXPECT_ERROR(e, errc::cancelled, "cancelled by rank 0");
    }
    co_await expect_usable(world);
  }
}

SCENARIO(a_cancelled_receive_leaves_the_message) {
  std::array value{-1};
  const auto [e] =
      co_await world.recv(value, previous_rank(world), asio::cancel_after(1ms, asio::as_tuple));
  EXPECT_ERROR(e, errc::cancelled, "recv: cancelled");
  co_await world.barrier();
  const std::array mine{world.rank()};
  co_await world.send(mine, next_rank(world));
  co_await world.recv(value, previous_rank(world));
  EXPECT(value[0] == previous_rank(world));
}

SCENARIO(a_cancelled_send_fails_its_receive) {
  bytes data(500000);
  const error sender = co_await outcome_of(world.send(data, next_rank(world), {.timeout = 1ms}));
  EXPECT_ERROR(sender, errc::timed_out, "send: ");
  co_await world.barrier();
  const error receiver = co_await outcome_of(world.recv(data, previous_rank(world)));
  EXPECT_ERROR(receiver, errc::timed_out, fmt::format("rank {} timed out", previous_rank(world)));
}

SCENARIO(closing_delivers_what_was_sent) {
  const int last = world.size() - 1;
  const bytes message = random_bytes(50000, 7);
  if (world.rank() == 0) {
    std::vector<pending<>> sends;
    sends.reserve(15);
    for (int i = 0; i < 15; ++i) sends.push_back(world.send(message, last, eager));
    co_await world.close();
    co_await wait_all(sends);
    const error e = co_await outcome_of(world.barrier());
    EXPECT_ERROR(e, errc::closed, "barrier: the communicator has been closed");
    co_return;
  }
  if (world.rank() == last) {
    co_await pause(30ms);
    for (int i = 0; i < 15; ++i) {
      bytes received(message.size());
      co_await world.recv(received, 0);
      EXPECT(received == message);
    }
  }
  const error unsent = co_await outcome_of(world.recv({}, 0));
  EXPECT_ERROR(unsent, errc::closed, "rank 0 has left");
  const error unstarted = co_await outcome_of(world.barrier());
  EXPECT_ERROR(unstarted, errc::closed, "has left");
}

}  // namespace
}  // namespace convene::test
