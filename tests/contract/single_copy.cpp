// Messages that are read in the sender's memory, and `communicator::allocate`: contract rule 5.

#include <asio/cancel_after.hpp>

#include "contract/scenario.hpp"
#include "support/filling.hpp"

namespace convene::test {
namespace {

/// Sizes grow, so that peers have to map more, and freed memory is used again.
HOST_SCENARIO(allocated_memory_is_zeroed_and_arrives) {
  std::vector<tensor> kept;
  for (int round = 0; round < 12; ++round) {
    const tensor mine = world.allocate(dtype::int32, shape(3, round * round * 1500 + round));
    EXPECT(mine.shape() == shape(3, round * round * 1500 + round) && holds_only(mine.as<int>(), 0));
    EXPECT(reinterpret_cast<std::uintptr_t>(mine.data()) % 64 == 0);
    fill_with(mine.as<int>(), 100 * world.rank() + round);
    const tensor theirs(dtype::int32, mine.shape());
    const pending<> sending = world.send(mine, next_rank(world), eager);
    co_await world.recv(theirs, previous_rank(world));
    co_await sending.wait();
    EXPECT(holds_only(theirs.as<int>(), 100 * previous_rank(world) + round));
    if (round % 3 == 0) kept.push_back(mine);
  }
  co_await world.close();
  EXPECT(holds_only(kept.back().as<int>(), 100 * world.rank() + 9));
}

/// The sender overwrites its buffer as soon as it has it back, perhaps in the midst of a read.
HOST_SCENARIO(a_send_and_its_receive_end_alike_whenever_it_is_cancelled) {
  if (world.size() == 1 || world.rank() > 1) co_return;
  const shape extent(400000);
  const std::array buffers{world.allocate(dtype::int32, extent), tensor(dtype::int32, extent)};
  for (int round = 1; round <= 60; ++round) {
    const tensor& data = buffers.at(static_cast<std::size_t>(round % 2));
    std::array sent{0};
    if (world.rank() == 0) {
      fill_with(data.as<int>(), round);
      co_await world.recv({}, 1);
      const auto delay = std::chrono::microseconds(round * round / 6);
      const auto [e] = co_await world.send(data, 1, asio::cancel_after(delay, asio::as_tuple));
      data.as<int>().back() = -1;
      sent[0] = e ? 0 : 1;
      co_await world.send(sent, 1);
    } else {
      co_await world.send({}, 0);
      const error e = co_await outcome_of(world.recv(data, 0));
      co_await world.recv(sent, 0);
      EXPECT_IN(e.message(),
                sent[0] == 1 ? !e && holds_only(data.as<int>(), round) : e == errc::cancelled);
    }
  }
}

/// There are more messages than a link's region table can expose at once.
HOST_SCENARIO(many_single_copy_messages_are_received_in_any_order) {
  constexpr std::uint32_t count = 80;
  std::vector<tensor> buffers;
  std::vector<pending<>> sends;
  for (std::uint32_t tag = 0; tag < count; ++tag) {
    const tensor& data = buffers.emplace_back(world.allocate(dtype::int32, shape(9000)));
    fill_with(data.as<int>(), static_cast<int>(tag));
    sends.push_back(world.send(data, next_rank(world), {.tag = tag}, eager));
  }
  const tensor got(dtype::int32, shape(9000));
  for (std::uint32_t tag = count; tag-- > 0;) {
    co_await world.recv(got, previous_rank(world), {.tag = tag});
    EXPECT(holds_only(got.as<int>(), static_cast<int>(tag)));
  }
  co_await wait_all(sends);
}

}  // namespace
}  // namespace convene::test
