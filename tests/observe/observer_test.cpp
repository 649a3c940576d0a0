// The observer, the counters, the two lists and the log.

#include <map>
#include <mutex>
#include <thread>

#include <catch2/catch_test_macros.hpp>
#include <nlohmann/json.hpp>

#include <convene/convene.hpp>

#include "support/loop.hpp"

namespace convene::test {
namespace {

using nlohmann::json;

class recording_observer final : public observer {
 public:
  void on_start(const operation_record& op) override {
    const std::lock_guard lock(mutex_);
    starts.push_back(op);
  }
  void on_end(const operation_record& op) override {
    const std::lock_guard lock(mutex_);
    ends.push_back(op);
  }

  const operation_record& end_of(std::string_view name, int rank) const {
    const auto found = std::ranges::find_if(
        ends, [&](const operation_record& op) { return op.name == name && op.world_rank == rank; });
    REQUIRE(found != ends.end());
    return *found;
  }

  /// Whether each start has exactly one end.
  bool balances() const {
    std::map<std::pair<int, std::uint64_t>, int> seen;
    for (const operation_record& op : starts) seen[{op.world_rank, op.serial}] += 1;
    for (const operation_record& op : ends) seen[{op.world_rank, op.serial}] += 10;
    return std::ranges::all_of(seen, [](const auto& entry) { return entry.second == 11; });
  }

  std::vector<operation_record> starts;
  std::vector<operation_record> ends;

 private:
  std::mutex mutex_;
};

struct watched_ranks {
  config settings() const {
    config made;
    made.observer = seen;
    made.flight_recorder = 3;
    return made;
  }

  void run() {
    io.restart();
    io.run();
  }

  /// Rank 0 drives, and rank 2 gives the input back twice.
  std::vector<plan> compile_echo() {
    graph g;
    const auto echo = [](tensor x) { return x; };
    const node input = g.input();
    g.output({g.task(2, echo, input), g.task(2, echo, input)});
    std::vector<plan> plans(3);
    for (std::size_t i = 0; i < 3; ++i)
      compile(world[i], g, 0, [&plans, i](const error&, plan made) { plans[i] = std::move(made); });
    run();
    return plans;
  }

  std::shared_ptr<recording_observer> seen = std::make_shared<recording_observer>();
  asio::io_context io;
  std::vector<communicator> world = local_world(io.get_executor(), 3, settings());
  std::array<std::array<float, 6>, 3> data{};
};

TEST_CASE_METHOD(watched_ranks, "a value's and rows' records count what arrives") {
  const std::array<std::size_t, 3> all_to_first{6, 0, 0};
  for (std::size_t rank = 0; rank < 3; ++rank) {
    broadcast_value(world[rank], std::string(rank == 2 ? 100 : 7, 'x'), 2, asio::detached);
    all_to_all_rows(world[rank], data[rank], all_to_first, asio::detached);
  }
  CHECK(world[0].pending_operations().size() == 2);
  run();
  const operation_record& value = seen->end_of("broadcast_value", 0);
  CHECK((value.bytes == 100 && value.peer == 2 && value.sequence == 0U));
  CHECK(seen->end_of("all_to_all_rows", 0).bytes == 3 * sizeof data[0]);
  CHECK(seen->end_of("all_to_all_rows", 1).bytes == sizeof data[1]);
  CHECK((seen->balances() && world[0].counters().succeeded == 2));
}

TEST_CASE_METHOD(watched_ranks,
                 "an observer sees a start in the call and an end before the handler") {
  for (const communicator& rank : world) rank.barrier(asio::detached);
  std::vector<communicator> lanes;
  lanes.reserve(world.size());
  for (const communicator& rank : world) lanes.push_back(rank.lane(7));
  for (const communicator& lane : lanes) lane.barrier(asio::detached);
  std::size_t bytes_in_handler = 0;
  lanes[1].broadcast(data[1], 2,
                     [&](const error&) { bytes_in_handler = seen->end_of("broadcast", 1).bytes; });
  REQUIRE(seen->starts.size() == 7);
  CHECK(seen->ends.empty());
  CHECK(!seen->starts.back().ended);
  lanes[0].broadcast(data[0], 2, asio::detached);
  lanes[2].broadcast(data[2], 2, asio::detached);
  run();

  CHECK(bytes_in_handler == 24);
  CHECK(seen->balances());
  const operation_record& op = seen->end_of("broadcast", 1);
  CHECK((op.serial == 3 && op.lane == 7 && op.sequence == 1 && op.peer == 2));
  CHECK((op.communicator == lanes[0].id() && op.rank == 1 && op.size == 3));
  CHECK((op.ended && !op.failure && op.elapsed > 0ns));
  CHECK(to_string(op).starts_with("broadcast #1 of 24 bytes with root 2 on lane 7: done in "));
}

TEST_CASE_METHOD(watched_ranks, "failures are seen and counted") {
  asio::cancellation_signal stop;
  world[0].recv(data[0], 1, {.tag = 5}, asio::bind_cancellation_slot(stop.slot(), asio::detached));
  world[0].barrier({.timeout = 1ms}, asio::detached);
  world[0].send(data[1], 9, asio::detached);
  world[0].send(data[2], 1, asio::detached);
  world[1].recv(data[1], 0, asio::detached);
  CHECK(world[0].counters().pending() >= 2);
  stop.emit(asio::cancellation_type::terminal);
  run();

  CHECK(seen->balances());
  CHECK((seen->end_of("recv", 0).failure == errc::cancelled && seen->end_of("recv", 0).tag == 5));
  CHECK(seen->end_of("barrier", 0).failure == errc::timed_out);
  const json totals = json::parse(to_json(world[0].counters()));
  for (const auto& [name, count] : std::map<std::string, int>{{"started", 4},
                                                              {"pending", 0},
                                                              {"succeeded", 1},
                                                              {"failed", 3},
                                                              {"cancelled", 1},
                                                              {"timed_out", 1},
                                                              {"bytes_sent", 24},
                                                              {"bytes_received", 0}}) {
    INFO(name);
    CHECK(totals.at(name) == count);
  }
  CHECK(totals.at("control_messages_sent") > 0);
  CHECK(world[1].lane(1).counters().bytes_received == 24);
}

TEST_CASE("what is held for a peer is counted, with one warning at half of the limit") {
  asio::io_context io;
  std::vector<std::string> warnings;
  config settings;
  settings.log_sink = [&](log_level level, int rank, std::string_view message) {
    if (level == log_level::warning && rank == 1) warnings.emplace_back(message);
  };
  const std::vector<communicator> world = local_world(io.get_executor(), 2, settings);
  CHECK((world[1].counters().held_entries == 0 && world[1].counters().most_held_for == -1));
  const std::uint64_t limit = world[1].counters().held_limit;
  const communicator lane = world[0].lane(1);
  std::optional<communicator> unread = world[1].lane(1);
  const pending<error> watch = world[1].failed(eager);
  std::uint64_t sent = 0;
  const auto fill_to = [&](std::uint64_t entries) {
    while (sent < entries) {
      lane.send({}, 1, asio::detached);
      if (++sent % 1024 == 0) io.poll();
    }
    REQUIRE(run_until(io, [&] { return world[1].counters().most_held == entries; }));
    io.run_for(5ms);
  };

  fill_to(limit / 2);
  CHECK(warnings.empty());
  fill_to(limit / 2 + 2000);
  REQUIRE(warnings.size() == 1);
  CHECK(warnings[0].find("over half of the 524288 entries that it may keep for rank 0") !=
        std::string::npos);
  const json totals = json::parse(to_json(world[1].counters()));
  CHECK((totals.at("held_entries") == sent && totals.at("most_held") == sent));
  CHECK((totals.at("most_held_for") == 0 && totals.at("held_limit") == limit));
  unread.reset();
  CHECK(run_until(io, [&] { return world[1].counters().held_entries == 0; }));
}

TEST_CASE_METHOD(watched_ranks, "transfers are seen whole, and not as their sub-operations") {
  bundle b;
  b.add("weights", tensor(dtype::float32, shape(100'000)));
  const object_store owner(world[0]);
  const object_store reader(world[2]);
  send_bundle(world[0], b, 1, asio::detached);
  recv_bundle(world[1], any_rank, asio::detached);
  owner.serve(asio::detached);
  reader.get(owner.put(b), asio::detached);
  REQUIRE(run_until(io, [&] { return seen->ends.size() == 3; }));
  world[0].close(asio::detached);
  run();

  CHECK((seen->balances() && seen->starts.size() == 5));
  CHECK(seen->end_of("send_bundle", 0).bytes == 400'000);
  CHECK(seen->end_of("recv_bundle", 1).bytes == 400'000);
  CHECK(!seen->end_of("recv_bundle", 1).peer);
  CHECK(seen->end_of("get", 2).peer == 0);
  CHECK((world[0].counters().started == 3 && world[0].counters().succeeded == 3));
  CHECK(world[0].counters().bytes_sent >= 800'000);
}

TEST_CASE_METHOD(watched_ranks, "a plan's calls are seen, counted and listed") {
  const std::vector<plan> plans = compile_echo();
  CHECK(seen->end_of("compile", 1).sequence == 0);

  bool answered = false;
  plans[0].execute(tensor(dtype::int32, shape(4)),
                   [&](const error& e, const auto&) { answered = !e; });
  io.restart();
  io.poll();
  const auto pending = world[0].pending_operations();
  const auto execution = std::ranges::find(pending, "execute", &operation_record::name);
  REQUIRE(execution != pending.end());
  CHECK((execution->waiting_for == std::vector{2} && execution->bytes == 16));
  CHECK(world[0].counters().pending() == pending.size());

  plans[2].serve(asio::detached);
  REQUIRE(run_until(io, [&] { return answered; }));
  io.poll();  // The plan goes idle.
  for (const communicator& rank : world) CHECK(rank.counters().failed == 0);
  CHECK(std::ranges::count(seen->starts, "failed", &operation_record::name) == 0);
  plans[0].close(asio::detached);
  run();
  CHECK(seen->balances());
  CHECK((seen->end_of("execute", 0).bytes == 32 && !seen->end_of("serve", 2).failure));
  for (const communicator& rank : world) CHECK(rank.counters().pending() == 0);
}

TEST_CASE("an operation that is destroyed with its io_context still ends") {
  auto ranks = std::make_unique<watched_ranks>();
  const std::shared_ptr<recording_observer> seen = ranks->seen;
  const communicator survivor = ranks->world[0];
  SECTION("a communicator's") {
    survivor.barrier(asio::detached);
    ranks.reset();
    CHECK((seen->balances() && seen->end_of("barrier", 0).failure == errc::closed));
    CHECK((survivor.pending_operations().empty() && survivor.recent_operations().size() == 1));
    CHECK(survivor.counters().failed == 1);
  }
  SECTION("a plan's") {
    ranks->compile_echo()[0].execute(tensor(dtype::int32, shape(4)), asio::detached);
    ranks.reset();
    CHECK((seen->balances() && seen->end_of("execute", 0).failure == errc::closed));
    CHECK(survivor.counters().pending() == 0);
  }
}

TEST_CASE_METHOD(watched_ranks, "the flight recorder keeps the last few") {
  for (int round = 0; round < 5; ++round) {
    for (const communicator& rank : world) rank.barrier(asio::detached);
    run();
  }
  const json kept = json::parse(to_json(world[1].recent_operations()));
  REQUIRE(kept.size() == 3);
  for (std::size_t i = 0; i < 3; ++i) CHECK(kept[i].at("sequence") == i + 2);

  config greedy;
  greedy.flight_recorder = config::max_flight_recorder + 1;
  CHECK_THROWS_AS(local_world(io.get_executor(), 1, greedy), exception);
}

TEST_CASE("the pending operations need no setting, and name who is late") {
  asio::io_context io;
  const std::vector<communicator> world = local_world(io.get_executor(), 4);
  std::array<int, 2> data{};
  const communicator lane = world[0].lane(9);
  lane.barrier(asio::detached);
  world[2].lane(9).barrier(asio::detached);
  const auto only_late_ranks = [&] {
    return world[0].pending_operations().at(0).waiting_for == std::vector{1, 3};
  };
  REQUIRE(run_until(io, only_late_ranks));
  world[0].recv(data, 3, asio::detached);

  // From another thread, while nobody runs the loop.
  std::vector<operation_record> pending;
  std::jthread([&] {
    static_cast<void>(world[0].pending_operations());
    std::this_thread::sleep_for(2ms);
    pending = world[0].pending_operations();
  }).join();
  REQUIRE(pending.size() == 2);
  CHECK((pending[0].elapsed > pending[1].elapsed && pending[1].elapsed >= 2ms));
  CHECK(to_string(pending[0]).starts_with("barrier #0 on lane 9: pending for "));
  CHECK(to_string(pending[0]).ends_with(", waiting for ranks 1, 3"));
  CHECK(json::parse(to_json(pending))[1].at("waiting_for") == json::array({3}));
  CHECK(world[0].pending_operations(1).at(0).name == "barrier");
  CHECK((world[0].pending_operations(0).empty() && world[0].recent_operations().empty()));

  const communicator none;
  CHECK((none.pending_operations().empty() && none.counters().started == 0));
}

TEST_CASE_METHOD(watched_ranks, "threads may look while others work") {
  constexpr int rounds = 300;
  std::atomic<int> ended = 0;
  auto work = asio::make_work_guard(io);
  std::vector<std::jthread> threads;
  for (const communicator& rank : world) {
    threads.emplace_back([this] { io.run(); });
    threads.emplace_back([&ended, rank] {
      for (int i = 0; i < rounds; ++i) rank.barrier([&ended](const error&) { ++ended; });
    });
  }
  bool consistent = true;
  while (ended < 3 * rounds) {
    consistent = consistent && world[0].counters().pending() <= rounds &&
                 world[1].recent_operations().size() <= 3;
    for (const operation_record& op : world[2].pending_operations(8))
      consistent = consistent && op.serial == op.sequence.value() + 1;
    std::this_thread::yield();
  }
  work.reset();
  threads.clear();
  CHECK((consistent && seen->balances()));
  CHECK(world[0].counters().succeeded == rounds);
}

TEST_CASE("the log goes to a sink, and an observer that throws changes nothing") {
  struct thrower final : observer {
    void on_end(const operation_record& /*op*/) override { throw std::runtime_error("a\nb\x1b"); }
  };
  for (const log_level level : {log_level::off, log_level::warning, log_level::debug}) {
    std::vector<std::string> lines;
    config settings;
    settings.observer = std::make_shared<thrower>();
    settings.log = level;
    settings.log_sink = [&](log_level /*level*/, int /*rank*/, std::string_view message) {
      lines.emplace_back(message);
    };
    asio::io_context io;
    std::optional<error> outcome;
    local_world(io.get_executor(), 1, settings)[0].barrier(store_in(outcome));
    io.run();
    CHECK(succeeded(outcome));
    REQUIRE(lines.size() == (level == log_level::off ? 0 : level == log_level::debug ? 3 : 1));
    if (level != log_level::off) CHECK(lines.back() == R"(the observer threw: a\nb\u001b)");
    if (level == log_level::debug) CHECK(lines[1].starts_with("[1] barrier #0: done in "));
  }
}

TEST_CASE("any text stays text in JSON") {
  const auto through_json = [](const std::string& text) {
    operation_record op;
    op.lane = UINT64_MAX;
    op.failure = error(errc::backend_failure, text, {1, 2});
    const json parsed = json::parse(to_json(op));
    REQUIRE(parsed.at("lane") == "18446744073709551615");
    REQUIRE(parsed.at("failure").at("code") == "backend_failure");
    return parsed.at("failure").at("message").get<std::string>();
  };
  using namespace std::string_literals;
  const std::string valid = "\"}],\\ \\u0041 {} \n\t\0\x7f é € 😀 \u2028 \u0085"s;
  CHECK(through_json(valid) == valid);
  // Cut short, overlong, a surrogate, and past the last character.
  for (const std::string bad : {"\xe2\x82", "\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80"}) {
    std::string expected = "a";
    for (std::size_t i = 0; i < bad.size(); ++i) expected += "\uFFFD";
    CHECK(through_json("a" + bad) == expected);
    CHECK(through_json("a" + bad + "\"") == expected + "\"");
  }
}

}  // namespace
}  // namespace convene::test
