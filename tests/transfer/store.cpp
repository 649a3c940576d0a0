// The object store.

#include <asio/detached.hpp>

#include <convene/object_store.hpp>

#include "transfer/samples.hpp"

namespace convene::test {
namespace {

/// Every rank's reference.
asio::awaitable<std::vector<object_ref>> publish(communicator world, object_ref own) {
  std::vector<object_ref> all(static_cast<std::size_t>(world.size()));
  co_await world.all_gather(std::as_bytes(std::span(&own, 1)),
                            std::as_writable_bytes(std::span(all)));
  co_return all;
}

step expect_unknown(object_store store, object_ref ref) {
  const error e = co_await error_of(store.get(ref));
  EXPECT_ERROR(e, errc::invalid_argument, "get");
}

/// From itself, and three times at once from the next rank.
step pull_from_neighbours(communicator world, object_store store, sort kind) {
  const bundle value = sample(world, kind, world.rank());
  const object_ref own = object_store(world).put(value);
  EXPECT(own && own.owner == world.rank() && own.store == world.id());
  const std::vector<object_ref> refs = co_await publish(world, own);
  const object_ref theirs = refs[static_cast<std::size_t>(next_rank(world))];
  std::vector<bundle> rooms;
  std::vector<pending<bundle>> getting;
  for (int i = 0; i < 5; ++i) {
    rooms.push_back(zeros_like(home_of(world), value));
    getting.push_back(store.get(i < 2 ? own : theirs, intake_for(i, rooms.back()), eager));
  }
  const std::vector<bundle> all = co_await wait_all(getting);
  for (std::size_t i = 0; i < all.size(); ++i) {
    const int owner = i < 2 ? world.rank() : next_rank(world);
    EXPECT(is_sample(world, all[i], kind, owner) && all[i].sender() == owner);
    if (i != 3) EXPECT(shares(all[i], i == 0 ? value : rooms[i]));
  }
  if (kind == sort::medium) {
    const error e = co_await error_of(store.get(theirs, intake::into(bundle())));
    EXPECT_ERROR(e, errc::mismatch, "get");
    const bundle part = co_await store.get(theirs, intake::allocated().only("t4"));
    const bundle whole = sample(kind, next_rank(world));
    EXPECT(part.size() == 1 && holds(home_of(world), part.at(0), whole.at("t4")));
  }
  co_await world.barrier();
  EXPECT(store.erase(own) && !store.erase(own));
  co_await store.wait_unused(own);
  co_await world.barrier();
  co_await expect_unknown(store, own);
  co_await expect_unknown(store, theirs);
}

step use_bad_references(communicator world, object_store store) {
  const object_store apart(world.lane(0));
  const object_ref foreign = apart.put(bundle());
  const object_ref own = store.put(bundle());
  const object_ref never{own.store, ~std::uint64_t{0}, next_rank(world)};
  const object_ref nowhere{own.store, own.object, world.size()};
  for (const object_ref& ref : std::array{object_ref(), foreign, nowhere, never}) {
    co_await expect_unknown(store, ref);
    if (ref.store == own.store && ref.owner == own.owner) continue;
    EXPECT(thrown_by([&] { store.erase(ref); }) == errc::invalid_argument);
    const error e = co_await outcome_of(store.wait_unused(ref));
    EXPECT_ERROR(e, errc::invalid_argument, "wait_unused");
  }
}

/// Rank 0 overwrites its object as soon as it may, while the last rank is getting it.
step overwrite_after_a_get(communicator world, object_store store, int round) {
  const bundle value = sample(world, sort::packed, round);
  const object_ref ref = (co_await publish(world, store.put(value)))[0];
  const bundle room = zeros_like(home_of(world), value);
  const intake notifying = intake::allocated_by([&](const manifest::entry& e) {
    if (e.name == "t0") world.send({}, 0, asio::detached);
    return room.at(e.name);
  });
  pending<bundle> getting;
  if (world.rank() == last_rank(world)) getting = store.get(ref, notifying, eager);
  if (world.rank() == 0) {
    co_await world.recv({}, last_rank(world));
    EXPECT(store.erase(ref));
    co_await store.wait_unused(ref);
    for (const tensor& each : value.tensors()) std::memset(each.data(), 0, each.size_bytes());
  }
  if (!getting) co_return;
  const bundle got = co_await getting.wait();
  EXPECT(is_sample(world, got, sort::packed, round));
}

step end_gets_early(communicator world, object_store store) {
  const bundle expected = sample(sort::medium, 0);
  const object_ref own = store.put(placed(home_of(world), expected));
  const std::vector<object_ref> refs = co_await publish(world, own);
  const object_ref theirs = refs[static_cast<std::size_t>(next_rank(world))];
  for (int round = 0; round <= 12; ++round) {
    const bool by_timeout = round % 2 == 0 && may_time_out(world);
    const early_end mine(round + 20 * world.rank(), round < 12, by_timeout);
    const auto [e, got] = co_await store.get(theirs, mine.opts, mine.token());
    if (e && round < 12) EXPECT_ERROR(e, by_timeout ? errc::timed_out : errc::cancelled, "get");
    if (!e || round == 12) EXPECT_IN(e.message(), holds(home_of(world), got, expected));
  }
  co_await world.barrier();
  store.erase(own);
  co_await store.wait_unused(own);
}

SCENARIO(any_member_pulls_an_object) {
  const object_store store(world);
  const pending<> serving = store.serve(eager);
  for (const sort kind : std::array{sort::nothing, sort::mixed, sort::wordy, sort::medium})
    co_await pull_from_neighbours(world, store, kind);
  co_await use_bad_references(world, store);
  for (int round = 0; round < 4 && !staging_on_gpu; ++round)
    co_await overwrite_after_a_get(world, store, round);
  co_await end_gets_early(world, store);
  EXPECT(!serving.ready());
  co_await world.close();
  co_await serving.wait();
}

SCENARIO(a_get_waits_for_its_owner_to_serve) {
  const object_ref dropped = object_store(world).put(bundle());
  const object_store store(world);
  const object_ref own = store.put(sample(world, sort::medium, 0));
  EXPECT(own != dropped);
  const object_ref ref = (co_await publish(world, own))[0];
  const bundle shared = co_await store.get(own);
  EXPECT(is_sample(world, shared, sort::medium, 0));
  co_await expect_unknown(store, dropped);

  // Before the first serve, and after one was cancelled.
  for (int round = 0; round < 2; ++round) {
    pending<bundle> getting;
    pending<> serving;
    if (world.rank() > 0) {
      getting = store.get(ref, eager);
      const error e = co_await error_of(store.get(ref, {.timeout = 2ms}));
      EXPECT_ERROR(e, errc::timed_out, "rank 0");
      EXPECT(!getting.ready());
    }
    co_await world.barrier();
    if (world.rank() == 0) serving = store.serve(eager);
    if (world.rank() > 0) {
      const bundle got = co_await getting.wait();
      EXPECT(is_sample(world, got, sort::medium, 0));
    }
    co_await world.barrier();
    if (world.rank() == 0) {
      const auto [e] = co_await serving.wait(asio::cancel_after(0s, asio::as_tuple));
      EXPECT_ERROR(e, errc::cancelled, "serve");
    }
    co_await world.barrier();
  }
  if (world.rank() == 0) co_return;
  const error e = co_await error_of(store.get(ref));
  EXPECT_ERROR(e, errc::closed, "rank 0");
}

}  // namespace
}  // namespace convene::test
