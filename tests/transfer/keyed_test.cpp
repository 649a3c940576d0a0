// What keyed transfers keep, when one end is not reading or has gone.

#include <catch2/catch_test_macros.hpp>

#include "support/loop.hpp"
#include "support/memory.hpp"
#include "support/pairs.hpp"

namespace convene::test {
namespace {

TEST_CASE("sends that are given up leave nothing queued for a rank that is not reading") {
  asio::io_context io;
  const std::vector<communicator> world = make_pair_of_ranks(io, linked::by_shm);
  std::ptrdiff_t before = 0;
  constexpr std::uint64_t sends = 300000 / slowdown + 20000;
  for (std::uint64_t id = 0; id < sends; ++id) {
    if (id == 15000) before = memory_in_use();  // By now the link is full.
    static_cast<void>(send_keyed(world[0], std::to_string(id), bundle(), 1, eager));
    if (id % 100 != 0) continue;
    io.restart();
    io.poll();
  }
  CHECK(memory_in_use() - before < 256 << 10);

  std::optional<error> sent;
  send_keyed(world[0], "0", bundle().set_metadata("retried"), 1, store_in(sent));
  auto received = recv_keyed(world[1], "0", 0, asio::use_future);
  io.restart();
  io.run();
  CHECK((succeeded(sent) && received.get().metadata() == "retried"));
}

TEST_CASE("a send does not overtake one with its key that waits for the link") {
  ranks_apart t{config()};
  const auto poll = [&t](std::size_t rank) {
    t.loops[rank].restart();
    return t.loops[rank].poll_one();
  };
  for (int i = 0; i < 15000; ++i)
    static_cast<void>(send_keyed(t.world[0], "other", bundle(), 1, eager));
  // The sends start at every stage of the link's draining.
  std::vector<std::string> order;
  constexpr std::size_t count = 200;
  for (std::size_t i = 0; i < count; ++i) {
    send_keyed(t.world[0], "key", bundle().set_metadata(std::to_string(i)), 1, asio::detached);
    recv_keyed(t.world[1], "key", 0, [&order, i](const error&, const bundle& got) {
      order.emplace_back(got.metadata() == std::to_string(i) ? "in order" : "overtaken");
    });
    poll(1);
    poll(0);
  }
  for (std::size_t turn = 0; order.size() < count; ++turn) poll(turn % 2);
  CHECK(order == std::vector<std::string>(count, "in order"));
}

TEST_CASE("a receive from any rank outlasts a send whose rank is found to be lost") {
  asio::io_context io;
  const std::vector<communicator> world = local_world(io.get_executor(), 3);
  auto received = recv_keyed(world[0], "key", any_rank, asio::use_future);
  send_keyed(world[1], "key", bundle(), 0, asio::detached);
  detail::run_out_of_memory(*detail::handle_of(world[1]));
  send_keyed(world[2], "key", bundle(), 0, asio::detached);
  io.run();
  CHECK(received.get().sender() == 2);
}

TEST_CASE("the keyed sends of a rank that is lost are forgotten") {
  asio::io_context io;
  const std::vector<communicator> world = local_world(io.get_executor(), 3);
  std::optional<error> unsent;
  send_keyed(world[1], "key", bundle(), 0, store_in(unsent));
  const pending<error> watch = world[0].failed(eager);
  REQUIRE(run_until(io, [&] { return world[0].counters().held_entries > 0; }));
  detail::run_out_of_memory(*detail::handle_of(world[1]));  // It closes its links, as if it died.
  REQUIRE(run_until(io, [&] { return watch.ready() && unsent; }));
  CHECK(world[0].counters().held_entries == 0);

  send_keyed(world[2], "key", bundle(), 0, asio::detached);
  auto received = recv_keyed(world[0], "key", any_rank, asio::use_future);
  io.restart();
  io.run();
  CHECK(received.get().sender() == 2);
}

}  // namespace
}  // namespace convene::test
