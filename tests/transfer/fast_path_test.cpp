// A read or a write that waits alone stays on the fast path until something else happens, or the
// loop is about to sleep. Whatever happens first must find it as if it were a composed operation.

#include <catch2/catch_test_macros.hpp>

#include "support/loop.hpp"
#include "support/pairs.hpp"

namespace convene::test {
namespace {

bundle numbered(int number) {
  const tensor one(dtype::int32, shape(1));
  one.as<int>()[0] = number;
  return bundle().add("number", one);
}

/// A channel from rank 0 to rank 1, with room for one value, and one operation that waits on it.
struct lone_wait {
  lone_wait() {
    if (reading) {
      reader.read(asio::bind_cancellation_slot(stop.slot(), [this](error e, const bundle& value) {
        if (!e) taken.push_back(value.at(0).as<int>()[0]);
        outcome = std::move(e);
      }));
    } else {
      std::optional<error> first;
      writer.write(numbered(0), store_in(first));
      REQUIRE(run_until(*io, [&] { return succeeded(first); }));
      writer.write(numbered(1), asio::bind_cancellation_slot(stop.slot(), store_in(outcome)));
    }
    io->restart();
    for (int turns = GENERATE(0, 1, 40); turns > 0; --turns) io->poll_one();
    REQUIRE(!outcome);
  }

  error wait() {
    REQUIRE(run_until(*io, [this] { return outcome.has_value(); }));
    return outcome.value_or(error());
  }

  void read_more(std::size_t count) {
    const std::size_t wanted = taken.size() + count + (reading && !outcome ? 1 : 0);
    while (count-- > 0)
      reader.read([this](const error& e, const bundle& value) {
        taken.push_back(e ? -1 : value.at(0).as<int>()[0]);
      });
    REQUIRE(run_until(*io, [&] { return taken.size() == wanted; }));
  }

  communicator& own() { return world[reading ? 1 : 0]; }
  communicator& other() { return world[reading ? 0 : 1]; }
  channel& own_end() { return reading ? reader : writer; }
  channel& other_end() { return reading ? writer : reader; }

  const linked how = GENERATE(linked::in_process, linked::by_shm, linked::by_epoll);
  const bool reading = GENERATE(true, false);
  std::optional<error> outcome;
  std::vector<int> taken;
  asio::cancellation_signal stop;
  std::unique_ptr<asio::io_context> io = std::make_unique<asio::io_context>();
  std::vector<communicator> world = make_pair_of_ranks(*io, how);
  channel writer{world[0], 0, 0, {1}, {.capacity = 1}};
  channel reader{world[1], 0, 0, {1}};
};

TEST_CASE_METHOD(lone_wait, "a lone wait keeps its place before later calls") {
  for (int i = reading ? 0 : 2; i < 4; ++i) writer.write(numbered(i), asio::detached);
  read_more(reading ? 3 : 4);
  CHECK(!wait());
  CHECK(taken == std::vector{0, 1, 2, 3});
}

TEST_CASE_METHOD(lone_wait, "a lone wait ends when the other end acts, and is counted once") {
  reading ? writer.write(numbered(0), asio::detached) : read_more(1);
  CHECK(!wait());
  CHECK(taken == std::vector{0});
  const counters totals = own().counters();
  CHECK(totals.started == (reading ? 1U : 2U));
  CHECK(totals.succeeded == totals.started);
  CHECK(own().pending_operations().empty());
}

TEST_CASE_METHOD(lone_wait, "a lone wait is cancelled, and loses no value") {
  stop.emit(asio::cancellation_type::terminal);
  CHECK(wait() == errc::cancelled);
  writer.write(numbered(7), asio::detached);
  read_more(reading ? 1 : 2);
  CHECK(taken == (reading ? std::vector{7} : std::vector{0, 7}));
}

TEST_CASE_METHOD(lone_wait, "a lone wait is listed as pending") {
  const std::vector<operation_record> listed = own().pending_operations();
  REQUIRE(listed.size() == 1);
  CHECK(listed[0].name == (reading ? "read" : "write"));
  CHECK(listed[0].waiting_for == std::vector{other().rank()});
}

TEST_CASE_METHOD(lone_wait, "a lone wait ends with the channel or the communicator") {
  SECTION("its own end closes") {
    own_end().close();
    CHECK(wait() == errc::closed);
  }
  SECTION("the other end is dropped") {
    other_end() = {};
    CHECK(wait() == errc::closed);
  }
  SECTION("either rank aborts") {
    (GENERATE(true, false) ? own() : other()).abort();
    CHECK(wait() == errc::aborted);
  }
  SECTION("the io_context is destroyed") {
    io.reset();
    CHECK(!outcome);
    CHECK(own().counters().started == (reading ? 1U : 2U));
  }
}

TEST_CASE_METHOD(lone_wait, "a lone wait outlasts its handle, and delays its rank's close") {
  own_end() = {};
  std::optional<error> closed;
  own().close(store_in(closed));
  io->poll();
  CHECK((!outcome && !closed));
  reading ? writer.write(numbered(0), asio::detached) : read_more(1);
  CHECK(!wait());
  CHECK(run_until(*io, [&] { return succeeded(closed); }));
}

TEST_CASE_METHOD(lone_wait, "a rank serves its objects during a lone wait") {
  stop.emit(asio::cancellation_type::terminal);
  REQUIRE(wait() == errc::cancelled);
  const object_store owner(own());
  const object_store client(other());
  const pending<> serving = owner.serve(eager);
  const object_ref ref = owner.put(numbered(5));
  const pending<bundle> waiting = reading ? reader.read(eager) : pending<bundle>();
  const pending<> writing = reading ? pending<>() : writer.write(numbered(1), eager);
  int fetched = 0;
  client.get(ref,
             [&](const error& e, const bundle& got) { fetched = e ? -1 : got.at(0).as<int>()[0]; });
  REQUIRE(run_until(*io, [&] { return fetched != 0; }));
  CHECK(fetched == 5);
  CHECK(!(reading ? waiting.ready() : writing.ready()));
}

TEST_CASE("a lone wait's age counts from its first turn at the latest") {
  asio::io_context io;
  const auto world = make_pair_of_ranks(io, linked::by_shm);
  const channel reader(world[1], 0, 0, {1});
  const pending<bundle> waiting = reader.read(eager);
  io.poll_one();
  const auto turned = std::chrono::steady_clock::now();
  CHECK(world[1].pending_operations().at(0).started <= turned);
}

TEST_CASE("a fast path that empties the send queue lets the loop end") {
  asio::io_context io;
  const auto world = make_pair_of_ranks(io, linked::by_shm);
  const channel reader(world[1], 0, 0, {1});
  // Their first frames are a few more than a ring holds.
  constexpr std::uint64_t count = 130;
  std::vector<channel> writers;
  writers.reserve(count);
  for (std::uint64_t id = 0; id < count; ++id)
    writers.emplace_back(world[0], id, 0, std::vector{1});
  io.poll_one();
  reader.read({.timeout = 0s}, asio::detached);  // It makes room.
  writers.front().write(numbered(0), asio::detached);
  io.poll();
  CHECK(io.stopped());
}

}  // namespace
}  // namespace convene::test
