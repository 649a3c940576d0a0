// How transfers and their handles live on an executor: contract rules 1, 2 and 5.

#include <algorithm>
#include <cstring>
#include <thread>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <convene/convene.hpp>

#include "support/filling.hpp"
#include "support/loop.hpp"
#include "support/memory.hpp"
#include "support/pairs.hpp"

namespace convene::test {
namespace {

void overwrite(const bundle& value, std::uint8_t with) {
  for (const tensor& each : value.tensors()) std::memset(each.data(), with, each.size_bytes());
}

/// Some tensors that are packed, and one of `size` bytes.
bundle all_bytes(std::uint8_t value, std::size_t size = 600000) {
  bundle made;
  for (const std::size_t each : {std::size_t{10}, size, std::size_t{20}})
    made.add(std::to_string(made.size()), tensor(dtype::uint8, shape(each)));
  overwrite(made, value);
  return made;
}

bool has_only(const bundle& got, std::uint8_t value) {
  return got.size() == 3 && std::ranges::all_of(got.tensors(), [&](const tensor& each) {
           return !each.empty() && holds_only(each.as<std::uint8_t>(), value);
         });
}

/// The result of an operation that has ended.
std::pair<error, bundle> result_of(const pending<bundle>& started) {
  REQUIRE(started.ready());
  asio::io_context other;
  std::pair<error, bundle> result;
  started.wait(asio::bind_executor(other, [&](error e, bundle got) { result = {e, got}; }));
  other.run();
  return result;
}

TEST_CASE_METHOD(two_ranks, "transfers take every kind of token") {
  const bundle value = all_bytes(1);
  std::optional<error> sent;
  send_bundle(world[0], value, 1, store_in(sent));
  auto got = recv_bundle(world[1], 0, asio::use_future);
  auto bad = recv_offer(world[1], 9, asio::use_future);
  auto late = recv_bundle(world[0], 1, asio::cancel_after(1ms, asio::as_tuple(asio::use_future)));
  const auto never_started = broadcast_bundle(world[0], value, 0);
  auto gathered = all_gather_tensor(world[0], value.at(0), asio::use_future);
  const pending<tensor> joined = all_gather_tensor(world[1], value.at(0), eager);
  CHECK((!sent && !joined.ready()));
  run();
  CHECK((succeeded(sent) && joined.ready()));
  CHECK(has_only(got.get(), 1));
  CHECK_THROWS_AS(bad.get(), exception);
  CHECK(std::get<0>(late.get()) == errc::cancelled);
  CHECK(gathered.get().shape() == shape(20));
}

enum class route { sent, broadcast, written, stored };

/// Each way from rank 0 to rank 1.
struct routes {
  explicit routes(std::vector<communicator> ranks) : world(std::move(ranks)) {}

  void start(route way, const bundle& value, const intake& terms, const options& opts = {}) {
    if (way == route::sent) {
      sending = send_bundle(world[0], value, 1, opts, eager);
      receiving = recv_bundle(world[1], 0, terms, opts, eager);
    } else if (way == route::broadcast) {
      broadcasting = broadcast_bundle(world[0], value, 0, opts, eager);
      receiving = broadcast_bundle(world[1], {}, 0, terms, opts, eager);
    } else if (way == route::written) {
      sending = writer.write(value, opts, eager);
      receiving = reader.read(terms, opts, eager);
    } else {
      sending = owner.serve(eager);
      receiving = client.get(ref = owner.put(value), terms, opts, eager);
    }
  }

  std::vector<communicator> world;
  channel writer{world[0], 0, 0, {1}};
  channel reader{world[1], 0, 0, {1}};
  object_store owner{world[0]};
  object_store client{world[1]};
  object_ref ref;
  pending<> sending;
  pending<bundle> broadcasting;
  pending<bundle> receiving;
};

route every_route() {
  return GENERATE(route::sent, route::broadcast, route::written, route::stored);
}

/// Returns whether the receiver ended within that many turns.
bool take_turns(asio::io_context& io, const routes& r, int turns) {
  io.restart();
  for (int i = 0; i < turns && !r.receiving.ready(); ++i) io.run_one();
  return r.receiving.ready();
}

TEST_CASE("a dropped receive leaves its targets, its allocator and its hook alone") {
  const route way = every_route();
  const linked how = GENERATE(linked::in_process, linked::by_shm, linked::by_epoll);
  bool finished = false;
  for (int turns = 0; !finished; turns += 1 + turns / 8) {
    CAPTURE(way, how, turns);
    asio::io_context io;
    const bundle room = all_bytes(0);
    bool dropped = false;
    const auto hook = [&](std::size_t, std::size_t) { CHECK_FALSE(dropped); };
    const intake terms = intake::allocated_by([&](const manifest::entry& e) {
      CHECK_FALSE(dropped);
      return room.at(e.name);
    });
    routes r(make_pair_of_ranks(io, how));
    r.start(way, all_bytes(1), terms, {.progress = hook});
    finished = take_turns(io, r, turns);
    CHECK((!finished || has_only(room, 1)));
    r.receiving = {};
    r.broadcasting = {};
    r.sending = {};
    dropped = true;
    overwrite(room, 2);
    int closed = 0;
    for (const communicator& rank : r.world)
      rank.close([&](const error& e) { closed += e ? 0 : 1; });
    io.restart();
    io.run();
    CHECK((closed == 2 && has_only(room, 2)));
  }
}

TEST_CASE("what a sender overwrites once it may is never delivered") {
  const route way = every_route();
  const linked how = GENERATE(linked::in_process, linked::by_shm, linked::by_epoll);
  bool finished = false;
  for (int turns = 0; !finished; turns += 1 + turns / 8) {
    CAPTURE(way, how, turns);
    asio::io_context io;
    const bundle value = all_bytes(1);
    routes r(make_pair_of_ranks(io, how));
    r.start(way, value, intake::allocated());
    finished = take_turns(io, r, turns);
    if (way == route::stored) {
      r.owner.erase(r.ref);
      r.owner.wait_unused(r.ref, [&](const error& e) { overwrite(value, e ? 1 : 2); });
    } else {
      r.sending = {};
      r.broadcasting = {};
      overwrite(value, 2);
      // A write that no reader had begun on leaves no trace.
      if (way == route::written) r.writer.write(all_bytes(1), asio::detached);
    }
    REQUIRE(run_until(io, [&] { return r.receiving.ready() && has_only(value, 2); }));
    const auto [e, got] = result_of(r.receiving);
    CAPTURE(e.message());
    const errc code = way == route::stored ? errc::invalid_argument : errc::cancelled;
    CHECK((e ? e == code && got.empty() : has_only(got, 1)));
  }
}

TEST_CASE("a send or a write that is cancelled succeeds exactly if its value is delivered") {
  const route way = GENERATE(route::sent, route::written);
  const linked how = GENERATE(linked::in_process, linked::by_shm, linked::by_epoll);
  const bundle value = all_bytes(1, GENERATE(10U, 50000U, 600000U));
  const auto hook = [](std::size_t, std::size_t) {};
  options opts;
  if (GENERATE(false, true)) opts.progress = hook;
  bool finished = false;
  for (int turns = 0; !finished; turns += 1 + turns / 16) {
    CAPTURE(way, how, value.size_bytes(), static_cast<bool>(opts.progress), turns);
    asio::io_context io;
    routes r(make_pair_of_ranks(io, how));
    asio::cancellation_signal stop;
    std::optional<error> outcome;
    const auto handler = asio::bind_cancellation_slot(stop.slot(), store_in(outcome));
    way == route::sent ? send_bundle(r.world[0], value, 1, opts, handler)
                       : r.writer.write(value, opts, handler);
    r.receiving = way == route::sent ? recv_bundle(r.world[1], 0, eager) : r.reader.read(eager);
    finished = take_turns(io, r, turns);
    stop.emit(asio::cancellation_type::terminal);
    REQUIRE(run_until(io, [&] { return outcome.has_value(); }));
    r.writer.close();  // It ends a read that the write has never reached.
    REQUIRE(run_until(io, [&] { return r.receiving.ready(); }));
    CHECK(succeeded(outcome) == has_only(result_of(r.receiving).second, 1));
  }
}

TEST_CASE("a write whose hook throws, or that only tries once, is read exactly if it succeeds") {
  asio::io_context io;
  routes r(make_pair_of_ranks(io, every_link()));
  const bool throws = GENERATE(false, true);
  const auto hook = [throws](std::size_t done, std::size_t total) {
    if (throws && done == total) throw std::domain_error("no");
  };
  const options opts{.timeout = throws ? forever : 0s, .progress = hook};
  std::optional<error> written;
  r.writer.write(all_bytes(1, throws && GENERATE(false, true) ? 600000 : 10), opts,
                 store_in(written));
  r.receiving = r.reader.read(eager);
  REQUIRE(run_until(io, [&] { return written.has_value(); }));
  r.writer.close();
  REQUIRE(run_until(io, [&] { return r.receiving.ready(); }));
  CHECK(succeeded(written) == !throws);
  CHECK(has_only(result_of(r.receiving).second, 1) == !throws);
}

TEST_CASE("tied weights are a target") {
  asio::io_context io;
  routes r(make_pair_of_ranks(io, every_link()));
  const auto tied = [size = GENERATE(10U, 600000U)](std::uint8_t value) {
    const tensor shared(dtype::uint8, shape(size));
    bundle made;
    made.add("embed", shared).add("norm", tensor(dtype::uint8, shape(5))).add("head", shared);
    overwrite(made, value);
    return made;
  };
  const bundle room = tied(0);
  r.start(every_route(), tied(1), intake::into(room));
  REQUIRE(run_until(io, [&] { return r.receiving.ready(); }));
  CHECK((has_only(result_of(r.receiving).second, 1) && has_only(room, 1)));
}

TEST_CASE("the io_context may be destroyed at any point of a transfer") {
  const route way = every_route();
  const linked how = GENERATE(linked::in_process, linked::by_shm);
  bool finished = false;
  for (int turns = 0; !finished; turns += 1 + turns / 8) {
    CAPTURE(way, how, turns);
    const auto token = std::make_shared<int>();
    const auto held = [token = std::weak_ptr(token)] {
      return [kept = token.lock()](const error&, const auto&...) { FAIL_CHECK("it was called"); };
    };
    std::optional<routes> r;
    {
      asio::io_context io;
      r.emplace(make_pair_of_ranks(io, how));
      const bundle value = all_bytes(1);
      const tensor_view memory = value.at(1);
      const intake terms = intake::allocated_by(
          [token](const manifest::entry& e) { return tensor(e.dtype, e.shape); });
      r->start(way, bundle(value).add("held", tensor(memory, token)), terms);
      recv_offer(r->world[0], any_rank, held());
      all_gather_list(r->world[0].lane(0), const_tensor_view(nullptr, dtype::int8, shape(0)),
                      held());
      channel(r->world[0], 1, 1, {0}).read(held());
      r->client.serve(held());
      finished = take_turns(io, *r, turns);
    }
    send_bundle(r->world[0], {}, 1, held());
    r->writer.write({}, held());
    r->client.get(r->ref, held());
    r->reader.close();
    r.reset();
    CHECK(token.use_count() == 1);
  }
}

TEST_CASE("idle handles keep no loop running, and outlive their communicator") {
  std::optional<asio::io_context> io(std::in_place);
  routes r(make_pair_of_ranks(*io, every_link()));
  const auto run = [&] {
    io->restart();
    io->run_for(60s);
    REQUIRE(io->stopped());
  };
  // The sender has dropped its send, so only the offer is left.
  offer held;
  r.sending = send_bundle(r.world[0], all_bytes(1), 1, eager);
  recv_offer(r.world[1], 0, [&](const error&, const offer& got) { held = got, r.sending = {}; });
  r.writer.write(all_bytes(1, 10), asio::detached);
  r.ref = r.owner.put(all_bytes(1));
  run();
  REQUIRE(held);

  std::vector<error> outcomes;
  const auto record = [&](const error& e, const auto&...) { outcomes.push_back(e); };
  if (GENERATE(false, true)) {
    for (const communicator& rank : r.world) rank.close(asio::detached);
    run();
    r.writer.write({}, record);
    r.reader.read(record);
    r.client.get(r.ref, record);
    run();
    CHECK(std::count(outcomes.begin(), outcomes.end(), errc::closed) == 3);
  }
  io.reset();
  CHECK(held.manifest().size() == 3);
  held.decline();
  r.writer.close();
}

TEST_CASE_METHOD(two_ranks, "closing ends an offer and a serve") {
  std::optional<error> sent;
  std::optional<error> served;
  std::optional<error> closed;
  offer held;
  object_store(world[1]).serve(store_in(served));
  send_bundle(world[0], all_bytes(1), 1, store_in(sent));
  recv_offer(world[1], 0, [&](const error&, const offer& got) {
    held = got;
    world[1].close(store_in(closed));
  });
  run();
  CHECK((succeeded(served) && succeeded(closed)));
  CHECK(sent == errc::closed);
  auto accepted = held.accept(asio::use_future);
  run();
  CHECK_THROWS_AS(accepted.get(), exception);
}

TEST_CASE_METHOD(two_ranks, "an abort ends a transfer on both sides") {
  const route way = every_route();
  routes r(world);
  const intake terms = intake::allocated_by([&](const manifest::entry& e) {
    world[0].abort();
    return tensor(e.dtype, e.shape);
  });
  r.start(way, all_bytes(1), terms);
  std::optional<error> outcome;
  if (r.sending) r.sending.wait(store_in(outcome));
  run();
  CHECK(result_of(r.receiving).first == errc::aborted);
  CHECK((outcome ? *outcome : result_of(r.broadcasting).first) == errc::aborted);
}

TEST_CASE_METHOD(two_ranks, "an abort wakes a reader on the writer's rank") {
  const channel ch(world[0], 0, 0, GENERATE(std::vector{0}, std::vector{0, 1}));
  const pending<bundle> reading = ch.read(eager);
  io.poll();
  world.at(GENERATE(0U, 1U)).abort();
  io.run_for(10s);
  CHECK(result_of(reading).first == errc::aborted);
}

TEST_CASE_METHOD(two_ranks, "a send on an aborted lane leaves the world in order") {
  const std::array lanes{world[0].lane(1), world[1].lane(1)};
  lanes[0].abort();
  std::optional<error> sent;
  send_bundle(lanes[0], all_bytes(2), 1, store_in(sent));
  run();
  CHECK(sent == errc::aborted);
  routes r(world);
  r.start(route::sent, all_bytes(1), intake::allocated());
  run();
  CHECK(has_only(result_of(r.receiving).second, 1));
}

TEST_CASE_METHOD(two_ranks, "a read that does not wait takes all of a value that is there") {
  const bundle value = all_bytes(1, GENERATE(10U, 600000U));
  const intake terms =
      intake::allocated_by([](const manifest::entry& e) { return tensor(e.dtype, e.shape); });
  routes r(world);
  r.sending = r.writer.write(value, eager);
  world[0].send({}, 1, asio::detached);
  world[1].recv({}, 0,
                [&](const error&) { r.receiving = r.reader.read(terms, {.timeout = 0s}, eager); });
  io.run_for(10s);
  CHECK(has_only(result_of(r.receiving).second, 1));
}

TEST_CASE("a write that has completed needs no more of the writer's loop") {
  ranks_apart ranks(with_either_link());
  auto& [loops, world] = ranks;
  const channel writer(world[0], 0, 0, {1}, {.capacity = 256});
  const bundle value = all_bytes(1, 29000);
  int written = 0;
  for (int i = 0; i < 256; ++i) writer.write(value, [&](const error& e) { written += e ? 0 : 1; });
  while (written == 0) REQUIRE(loops[0].run_one() == 1);
  loops[0].run_for(20ms);
  const channel reader(world[1], 0, 0, {1});
  int read = 0;
  for (int i = 0; i < written; ++i)
    reader.read([&](const error&, const bundle& got) { read += has_only(got, 1) ? 1 : 0; });
  loops[1].run_for(10s);
  CHECK(read == written);
}

TEST_CASE("a cancelled send whose loop is then held up still learns that it was received") {
  const config settings = with_either_link();
  bool received = false;
  for (int turns = 0; !received; ++turns) {
    REQUIRE(turns < 100);
    ranks_apart ranks(settings);
    auto& [loops, world] = ranks;
    asio::cancellation_signal stop;
    std::optional<error> sent;
    send_bundle(world[0], all_bytes(1, 10), 1,
                asio::bind_cancellation_slot(stop.slot(), store_in(sent)));
    const pending<bundle> receiving = recv_bundle(world[1], 0, eager);
    for (int i = 0; i < turns; ++i) loops.at(i % 2 == 0 ? 1 : 0).run_for(2ms);
    stop.emit(asio::cancellation_type::terminal);
    REQUIRE(run_until(loops[1], [&] { return receiving.ready(); }));
    std::this_thread::sleep_for(60ms);
    REQUIRE(run_until(loops[0], [&] { return sent.has_value(); }));
    received = has_only(result_of(receiving).second, 1);
    CHECK(succeeded(sent) == received);
  }
}

TEST_CASE("a write that waits for its link ends with the channel") {
  ranks_apart ranks(with_either_link());
  auto& [loops, world] = ranks;
  const channel writer(world[0], 0, 0, {1}, {.capacity = channel_options::max_capacity});
  const channel reader(world[1], 0, 0, {1});
  const bundle value = all_bytes(1, 29000);
  std::optional<error> written = error();
  while (succeeded(written)) {
    writer.write(value, store_in(written = {}));
    loops[0].restart();
    loops[0].run_for(20ms);
  }
  REQUIRE_FALSE(written);
  const bool aborts = GENERATE(false, true);
  if (aborts) {
    world[0].abort();
  } else {
    reader.close();
  }
  REQUIRE(run_until(loops[0], [&] { return written.has_value(); }));
  CHECK(written == (aborts ? errc::aborted : errc::closed));
}

TEST_CASE("a reader that takes nothing of a value counts as having begun on it") {
  bool ended = false;
  for (int turns = 0; !ended; ++turns) {
    CAPTURE(turns);
    asio::io_context io;
    const auto world = local_world(io.get_executor(), 3);
    const channel writer(world[0], 0, 0, {1, 2});
    const channel early(world[1], 0, 0, {1, 2});
    const channel late(world[2], 0, 0, {1, 2});
    asio::cancellation_signal stop;
    writer.write(all_bytes(1), asio::bind_cancellation_slot(stop.slot(), asio::detached));
    const pending<bundle> first = early.read(intake::allocated().only(), eager);
    for (int i = 0; i < turns && !first.ready(); ++i) io.run_one();
    ended = first.ready();
    stop.emit(asio::cancellation_type::terminal);
    writer.write(all_bytes(2, 10), asio::detached);
    const pending<bundle> second = late.read(eager);
    REQUIRE(run_until(io, [&] { return first.ready() && second.ready(); }));
    // The first value must not vanish for one reader, and count as read for the other.
    const pending<bundle> next = early.read({.timeout = 0s}, eager);
    REQUIRE(run_until(io, [&] { return next.ready(); }));
    const bool read_both = !result_of(first).first && !result_of(next).first;
    CHECK((!read_both || result_of(second).first == errc::cancelled));
    CHECK((!ended || read_both));
  }
}

TEST_CASE_METHOD(two_ranks, "what a broadcast's receiver leaves out counts against its cap") {
  routes r(world);
  r.start(route::broadcast, all_bytes(1), intake::allocated().only("0").max_bytes(1000));
  run();
  CHECK(result_of(r.receiving).first == errc::limit_exceeded);
  CHECK(result_of(r.broadcasting).first == errc::limit_exceeded);
}

TEST_CASE("a user's backend is told the stream of a put") {
  struct recorder final : backend {
    std::string_view name() const override { return "recorder"; }
    bool supports(const arguments& /*args*/) const override { return true; }
    void start(const operation& op) override {
      if (op.kind == operation_kind::send) streams.push_back(op.opts.stream);
      op.finish();
    }
    void cancel(const operation& op) noexcept override { op.finish(); }
    std::vector<cuda_stream> streams;
  };
  asio::io_context io;
  config settings;
  const auto seen = std::make_shared<recorder>();
  settings.backend = seen;
  routes r(local_world(io.get_executor(), 2, settings));
  // Nothing reads these, so host memory does for a GPU's.
  const auto on_gpu = [](std::span<float> memory) {
    const tensor_view view(memory.data(), dtype::float32, shape(memory.size()), device::cuda(0));
    return bundle().add("x", tensor(view, nullptr));
  };
  std::array<float, 4> source{};
  std::array<float, 4> target{};
  const auto stream = reinterpret_cast<cuda_stream>(&source);
  r.sending = r.owner.serve(eager);
  const object_store& getter = GENERATE(false, true) ? r.owner : r.client;
  r.receiving = getter.get(r.owner.put(on_gpu(source), {.stream = stream}),
                           intake::into(on_gpu(target)), eager);
  // This backend finishes a receive without waiting for its send.
  REQUIRE(run_until(io, [&] { return r.receiving.ready() && !seen->streams.empty(); }));
  CHECK_FALSE(result_of(r.receiving).first);
  CHECK(seen->streams == std::vector{stream});
}

TEST_CASE("a receiver may leave out thousands of tensors") {
  bundle value;
  const tensor one(dtype::uint8, shape(1));
  while (value.size() < 9000) value.add(std::to_string(value.size()), one);
  const auto names = GENERATE(std::vector<std::string>(), std::vector<std::string>{"8999"});
  asio::io_context io;
  routes r(make_pair_of_ranks(io, linked::by_epoll));
  r.start(route::sent, value, intake::allocated().only(names));
  io.run_for(60s);
  const auto [e, got] = result_of(r.receiving);
  CAPTURE(e.message());
  CHECK((!e && got.size() == names.size()));
}

void receive_after_many_offers(std::size_t metadata_bytes) {
  two_ranks ranks;
  const std::vector<communicator>& world = ranks.world;
  const bundle value = bundle().set_metadata(std::string(metadata_bytes, 'm'));
  constexpr std::uint64_t count = 100000 / slowdown;
  std::uint64_t right = 0;
  for (std::uint64_t i = 0; i < count; ++i)
    send_bundle(world[0], value, 1, [&](const error& e) { right += e ? 0U : 1U; });
  const auto receive_all = [&](const error&) {
    for (std::uint64_t i = 0; i < count; ++i)
      recv_bundle(world[1], 0, [&](const error& e, const bundle&) { right += e ? 0U : 1U; });
  };
  world[0].send({}, 1, asio::detached);
  world[1].recv({}, 0, receive_all);
  ranks.run();
  CHECK(right == 2 * count);
}

TEST_CASE("a hundred thousand offers with short manifests may wait", "[short_offers]") {
  receive_after_many_offers(400);
}

TEST_CASE("a hundred thousand offers with long manifests may wait", "[long_offers]") {
  receive_after_many_offers(800);
}

TEST_CASE_METHOD(two_ranks, "a channel and a store keep their communicator") {
  routes r(std::exchange(world, {}));
  r.world.clear();
  r.start(GENERATE(route::written, route::stored), all_bytes(1), intake::allocated());
  REQUIRE(take_turns(io, r, 100000));
  CHECK(has_only(result_of(r.receiving).second, 1));
}

TEST_CASE("a get times out by default, and a receive, a read and a serve do not") {
  config settings;
  settings.timeout = 1ms;
  asio::io_context io;
  routes r(local_world(io.get_executor(), 2, settings));
  const std::array waiting{recv_bundle(r.world[1], 0, eager), r.reader.read(eager)};
  const std::array sending{send_bundle(r.world[1], {}, 0, eager), r.client.serve(eager)};
  r.receiving = r.client.get(r.owner.put({}), eager);
  REQUIRE(take_turns(io, r, 100000));
  io.poll();
  CHECK(result_of(r.receiving).first == errc::timed_out);
  CHECK((!waiting[0].ready() && !waiting[1].ready() && !sending[0].ready() && !sending[1].ready()));
}

}  // namespace
}  // namespace convene::test
