// A plain receive from `any_rank`.

#include <convene/recv_any.hpp>

#include "transfer/scattered.hpp"

namespace convene::test {
namespace {

/// A message that differs for each `number`, and room for one.
scattered message_numbered(const communicator& world, int number, std::size_t columns = 3) {
  return {world, dtype::uint8, shape(2, columns), 2,
          random_bytes(2 * columns, static_cast<std::uint64_t>(number))};
}
scattered room_for_one(const communicator& world, std::size_t columns = 3) {
  return {world, dtype::uint8, shape(2, columns), 4};
}
bool is_numbered(const scattered& got, int number) {
  return got.has(random_bytes(got.view().size_bytes(), static_cast<std::uint64_t>(number)));
}

SCENARIO(a_receive_from_any_rank_gets_each_senders_messages_in_order) {
  for (const std::size_t columns : std::array<std::size_t, 2>{3, 40'000}) {
    const std::array sent{message_numbered(world, 2 * world.rank(), columns),
                          message_numbered(world, 2 * world.rank() + 1, columns)};
    std::vector<pending<>> sends;
    sends.reserve(sent.size());
    for (const scattered& each : sent)
      sends.push_back(world.send(each.view(), 0, {.tag = 5}, eager));
    std::vector<int> counts(static_cast<std::size_t>(world.size()));
    for (int i = 0; world.rank() == 0 && i < 2 * world.size(); ++i) {
      const scattered got = room_for_one(world, columns);
      const int sender = co_await recv_any(world, got.view(), {.tag = 5});
      EXPECT(is_numbered(got, 2 * sender + counts.at(static_cast<std::size_t>(sender))++));
    }
    co_await wait_all(sends);
    co_await world.barrier();
  }
}

SCENARIO(receives_from_one_rank_and_from_any_match_in_the_order_of_their_calls) {
  const std::array rooms{room_for_one(world), room_for_one(world), room_for_one(world),
                         room_for_one(world)};
  const error early = co_await outcome_of(world.recv(rooms[0].view(), any_rank, {.timeout = 1ms}));
  EXPECT(early == errc::timed_out);
  const pending<int> other_tag = recv_any(world, rooms[3].view(), {.tag = 1}, eager);
  std::vector<pending<>> receives;
  receives.reserve(3);
  for (std::size_t i = 0; i < 3; ++i)
    receives.push_back(
        world.recv(rooms[i].view(), i == 1 ? previous_rank(world) : any_rank, eager));
  co_await world.barrier();
  for (int i = 0; i < 4; ++i) {
    const scattered sent = message_numbered(world, i);
    co_await world.send(sent.view(), next_rank(world), {.tag = i == 3 ? 1U : 0U});
  }
  co_await wait_all(receives);
  const int sender = co_await other_tag.wait();
  EXPECT(sender == previous_rank(world));
  for (int i = 0; i < 4; ++i) EXPECT(is_numbered(rooms[static_cast<std::size_t>(i)], i));
  co_await world.barrier();
}

HOST_SCENARIO(a_receive_from_any_rank_fails_only_when_no_sender_is_left) {
  if (world.size() == 1) co_return;
  const scattered sent = message_numbered(world, world.rank());
  if (world.rank() == 1) co_await world.send(sent.view(), 0);
  if (world.rank() != 0) co_return;
  const scattered got = room_for_one(world);
  const int sender = co_await recv_any(world, got.view());
  EXPECT(sender == 1 && is_numbered(got, 1));
  const error alone = co_await outcome_of(world.recv(got.view(), any_rank));
  EXPECT_ERROR(alone, errc::closed, "has left");
  const pending<> to_self = world.send(sent.view(), 0, eager);
  co_await world.recv(got.view(), any_rank);
  co_await to_self.wait();
  EXPECT(is_numbered(got, 0));
  const error nowhere = co_await outcome_of(world.send(sent.view(), any_rank));
  EXPECT(nowhere == errc::invalid_argument);
}

}  // namespace
}  // namespace convene::test
