// `send_keyed` and `recv_keyed`. Each rank sends to the next, round a ring.

#include <asio/cancel_after.hpp>

#include <convene/keyed.hpp>

#include "transfer/samples.hpp"

namespace convene::test {
namespace {

SCENARIO(keyed_transfers_match_by_key_alone) {
  const std::array<std::string, 5> keys{"", "a", std::string("a\0", 2), std::string(256, 'k'),
                                        std::string(255, 'k') + 'l'};
  std::vector<pending<>> sends;
  sends.reserve(keys.size());
  for (int i = 0; i < 5; ++i) {
    sends.push_back(send_keyed(world, keys[static_cast<std::size_t>(i)],
                               sample(world, cheap_sorts[static_cast<std::size_t>(i) + 2], i),
                               next_rank(world), {.tag = 7}, eager));
  }
  const auto [e, none] = co_await recv_bundle(world, any_rank, {.timeout = 1ms}, asio::as_tuple);
  EXPECT(e == errc::timed_out);
  for (int i = 4; i >= 0; --i) {
    const sort kind = cheap_sorts[static_cast<std::size_t>(i) + 2];
    const intake terms = intake_for(i, zeros_like(home_of(world), sample(kind, i)));
    const int from = i % 2 == 0 ? any_rank : previous_rank(world);
    const bundle got = co_await recv_keyed(world, keys[static_cast<std::size_t>(i)], from, terms);
    EXPECT(is_sample(world, got, kind, i) && got.sender() == previous_rank(world));
  }
  co_await wait_all(sends);
}

SCENARIO(sends_with_one_key_match_in_order) {
  std::vector<pending<>> sends;
  sends.reserve(3);
  for (int i = 0; i < 3; ++i)
    sends.push_back(
        send_keyed(world, "key", sample(world, sort::tiny, i), next_rank(world), eager));
  for (int i = 0; i < 3; ++i) {
    const bundle got = co_await recv_keyed(world, "key", previous_rank(world));
    EXPECT(is_sample(world, got, sort::tiny, i));
  }
  co_await wait_all(sends);
}

SCENARIO(a_retry_with_the_same_key_works) {
  const auto [early, none] =
      co_await recv_keyed(world, "key", any_rank, {.timeout = 1ms}, asio::as_tuple);
  EXPECT(early == errc::timed_out);
  co_await world.barrier();
  const error unheard = co_await outcome_of(
      send_keyed(world, "key", sample(world, sort::wordy, 0), next_rank(world), {.timeout = 1ms}));
  EXPECT_ERROR(unheard, errc::timed_out, fmt::format("waiting for rank {}", next_rank(world)));
  co_await world.barrier();
  const pending<bundle> receiving = recv_keyed(world, "key", previous_rank(world), eager);
  co_await send_keyed(world, "key", sample(world, sort::medium, 1), next_rank(world));
  const bundle got = co_await receiving.wait();
  EXPECT(is_sample(world, got, sort::medium, 1));
}

step cancel_and_wait(const pending<>& send) {
  const auto [e] = co_await send.wait(asio::cancel_after(0s, asio::as_tuple));
  EXPECT_IN(e.message(), !e || e == errc::cancelled);
}

/// The receive meets the sends that have been given up, unless it reads their ends first.
SCENARIO(a_waiting_receive_outlasts_the_sends_that_never_heard_of_it) {
  const pending<bundle> receiving = recv_keyed(world, "key", any_rank, eager);
  co_await world.barrier();
  const bundle value = sample(world, sort::tiny, 1);
  for (int i = 0; i < 20; ++i) {
    const pending<> given_up = send_keyed(world, "key", value, next_rank(world), eager);
    // Another thread may have matched the send by now. Dropping it would then break the group, if
    // the backend matches by order.
    if (runs_on_several_threads && !may_time_out(world)) co_await cancel_and_wait(given_up);
  }
  co_await world.barrier();
  const pending<> sending = send_keyed(world, "key", value, next_rank(world), eager);
  auto [e, got] = co_await receiving.wait(asio::as_tuple);
  EXPECT_IN(e.message(), !e || (runs_on_several_threads && e == errc::cancelled));
  EXPECT(e || is_sample(world, got, sort::tiny, 1));
  co_await world.barrier();
  co_await cancel_and_wait(sending);  // It is left over if the receive took an earlier one.
  co_await world.barrier();
}

SCENARIO(a_matched_keyed_transfer_fails_at_both_ends) {
  const pending<> sending =
      send_keyed(world, "key", sample(world, sort::medium, 0), next_rank(world), eager);
  const error refused =
      co_await error_of(recv_keyed(world, "key", any_rank, intake::allocated().max_bytes(1)));
  const error unsent = co_await outcome_of(sending.wait());
  EXPECT_IN(unsent.message(), refused == errc::limit_exceeded && unsent == errc::limit_exceeded);
}

SCENARIO(keyed_transfers_refuse_bad_arguments) {
  const std::string key(257, 'k');
  const error sent = co_await outcome_of(send_keyed(world, key, bundle(), 0));
  EXPECT_ERROR(sent, errc::limit_exceeded, "the key is longer than 256 bytes");
  const error received = co_await error_of(recv_keyed(world, key, any_rank));
  EXPECT_ERROR(received, errc::limit_exceeded, "the key is longer than 256 bytes");
  const error nowhere = co_await outcome_of(send_keyed(world, "key", bundle(), any_rank));
  EXPECT_ERROR(nowhere, errc::invalid_argument, "send_keyed");
  const error nobody = co_await error_of(recv_keyed(world, "key", world.size()));
  EXPECT_ERROR(nobody, errc::invalid_argument, "recv_keyed");
}

}  // namespace
}  // namespace convene::test
