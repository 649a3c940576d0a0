// `admit` and `join`. The world is split in two, and its first ranks admit the rest, so that each
// has the same rank, and the same GPU, in the new world.

#include <asio/cancel_after.hpp>

#include <convene/acceptor.hpp>

#include "transfer/samples.hpp"

namespace convene::test {
namespace {

struct two_groups {
  /// Accepts on the root, and gives an empty request elsewhere.
  asio::awaitable<join_request> next_request() const {
    if (!admits || own.rank() != 0) co_return join_request();
    co_return co_await door.accept();
  }

  communicator own;
  bool admits = false;
  acceptor door;
  config where;
};

asio::awaitable<two_groups> divide(communicator world, int admitting) {
  two_groups made;
  made.admits = world.rank() < admitting;
  made.where = config::from_environment();  // It has rank 0's host.
  made.where.port = 0;
  made.own = co_await world.split(made.admits ? 0 : 1, 0);
  if (world.rank() == 0) made.door = acceptor(world.get_executor(), made.where);
  const std::vector<int> ports = co_await collect(world, made.door.port());
  made.where.port = static_cast<std::uint16_t>(ports[0]);
  co_return made;
}

asio::awaitable<pending<communicator>> begin_merging(const two_groups& g) {
  if (!g.admits) co_return g.own.join(g.where, "a note", eager);
  join_request request = co_await g.next_request();
  co_return g.own.admit(std::move(request), 0, eager);
}

SCENARIO(two_groups_become_one_world) {
  if (world.size() == 1) co_return;
  const two_groups g = co_await divide(world, (world.size() + 1) / 2);
  const pending<communicator> merging = co_await begin_merging(g);
  co_await expect_usable(g.own);
  const communicator both = co_await merging.wait();
  EXPECT(both.rank() == world.rank() && both.size() == world.size() && both.epoch() == 1);
  EXPECT(both.members() == world.members() && both.cuda_device() == world.cuda_device());
  const std::string link = world.transport(next_rank(world));
  EXPECT(both.transport(next_rank(both)) == (link == "local" ? "shm" : link));
  const std::vector<int> ids = co_await collect(world, static_cast<int>(both.id() % 1000003));
  EXPECT(std::ranges::count(ids, ids[0]) == world.size() && both.id() != world.id());

  co_await expect_usable(g.own);
  co_await g.own.close();
  co_await expect_usable(both);
  const bundle state = co_await broadcast_bundle(both, sample(both, sort::medium, both.rank()), 0);
  EXPECT(is_sample(both, state, sort::medium, 0));
  co_await both.close();
}

SCENARIO(a_declined_join_fails_on_all_its_members) {
  if (world.size() == 1) co_return;
  const two_groups g = co_await divide(world, 1);
  if (g.admits) {
    const join_request request = co_await g.next_request();
    EXPECT(request.size() == world.size() - 1 && request.note() == "from rank 0");
    request.decline("no room");
  } else {
    const std::string note = fmt::format("from rank {}", g.own.rank());
    const auto [e, none] = co_await g.own.join(g.where, note, asio::as_tuple);
    EXPECT_ERROR(e, errc::cancelled, "join: the request was declined: no room");
    EXPECT(!none);
  }
  co_await expect_usable(g.own);
}

/// In each round one rank cancels, a little later than in the round before.
SCENARIO(a_cancelled_join_has_one_outcome) {
  if (world.size() == 1 || world.size() > 5) co_return;
  for (int round = 0; round < 12; ++round) {
    const two_groups g = co_await divide(world, 1 + round % (world.size() - 1));
    // The joining ranks can be cancelled only once the root has their request.
    pending<communicator> merging;
    if (!g.admits) merging = co_await begin_merging(g);
    join_request request = co_await g.next_request();
    co_await world.barrier();
    if (g.admits) merging = g.own.admit(std::move(request), 0, eager);
    const auto delay = world.rank() == round % world.size() ? 40us * round * round : 1h;
    const auto [e, both] = co_await merging.wait(asio::cancel_after(delay, asio::as_tuple));
    EXPECT_IN(e.message(), !e || e == errc::cancelled || e == errc::peer_lost);
    const std::vector<int> failed = co_await collect(world, e ? 1 : 0);
    EXPECT_IN(e.message(), std::ranges::count(failed, failed[0]) == world.size());
    co_await expect_usable(g.own);
    if (both) co_await expect_usable(both);
  }
}

SCENARIO(closing_waits_for_an_admit) {
  if (world.size() == 1) co_return;
  const two_groups g = co_await divide(world, world.size() - 1);
  const pending<communicator> merging = co_await begin_merging(g);
  co_await g.own.close();
  const communicator both = co_await merging.wait();
  co_await expect_usable(both);
  co_await both.close();
}

}  // namespace
}  // namespace convene::test
