// What the library asks of a backend, and does with its answers.

#include <thread>

#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/calls.hpp"
#include "support/pairs.hpp"

namespace convene::test {
namespace {

/// Keeps what it is given, for the test to finish.
struct scripted_backend : backend {
  std::string_view name() const override { return label; }
  bool matches_by_id() const override { return by_id; }
  bool supports(const arguments& args) const override { return args.kind != lacking; }

  void open(const group& joined) override {
    if (joined.rank == failing_rank) throw std::runtime_error("no licence");
    groups.push_back(joined);
  }
  void close(const group& left) noexcept override {
    if (on_close) on_close(left);
    std::erase_if(groups, [&](const group& g) { return g.id == left.id && g.rank == left.rank; });
  }
  void start(const operation& op) override { on_start ? on_start(op) : started.push_back(op); }
  void cancel(const operation& op) noexcept override {
    cancelled.push_back(op);
    if (cancels_at_once) op.finish();
  }

  void finish_all() {
    for (const operation& op : std::exchange(started, {})) op.finish();
  }
  const operation& part_of(int rank) const {
    const auto found = std::ranges::find(started, rank, &operation::rank);
    REQUIRE(found != started.end());
    return *found;
  }

  std::string label = "scripted";
  bool by_id = false;
  bool cancels_at_once = true;
  std::optional<operation_kind> lacking;
  int failing_rank = -1;
  std::function<void(const operation&)> on_start;
  std::function<void(const group&)> on_close;

  std::vector<group> groups;
  std::vector<operation> started;
  std::vector<operation> cancelled;
};

config using_backend(std::shared_ptr<backend> data_backend) {
  config settings;
  settings.backend = std::move(data_backend);
  return settings;
}

struct with_script : one_loop {
  void make_world(int size, bool by_id = false) {
    script->by_id = by_id;
    world = local_world(ex, size, using_backend(script));
  }

  std::deque<observed<>> barriers_on(const std::vector<communicator>& group) {
    std::deque<observed<>> calls;
    for (const communicator& rank : group) rank.barrier(calls.emplace_back().token());
    settle();
    return calls;
  }

  /// What the next barrier gives on every rank.
  error next_on(const std::vector<communicator>& group) {
    script->started.clear();
    const auto calls = barriers_on(group);
    script->finish_all();
    settle();
    for (const auto& call : calls) REQUIRE(call.outcome);
    for (const auto& call : calls) CHECK(call.message() == calls[0].message());
    return *calls[0].outcome;
  }

  std::vector<communicator> lanes(std::uint64_t id) const {
    std::vector<communicator> opened;
    opened.reserve(world.size());
    for (const communicator& rank : world) opened.push_back(rank.lane(id));
    return opened;
  }

  std::shared_ptr<scripted_backend> script = std::make_shared<scripted_backend>();
  std::vector<communicator> world;
};

TEST_CASE_METHOD(with_script, "a backend is given an operation once all are ready, over any link") {
  world = make_pair_of_ranks(io, every_link(), using_backend(script));
  CHECK(world[0].transport(1) == "scripted");
  std::array<std::vector<float>, 2> data{{{1, 2, 3}, {0, 0, 0}}};
  const auto lane = lanes(9);
  std::array<observed<>, 2> calls;
  lane[0].broadcast(data[0], 0, calls[0].token());
  io.restart();
  io.run_for(2ms);
  CHECK(script->started.empty());
  lane[1].broadcast(data[1], 0, calls[1].token());
  while (script->started.size() < 2) REQUIRE(io.run_one_for(60s) > 0);

  const backend::operation root = script->part_of(0);
  const backend::operation other = script->part_of(1);
  CHECK((root.kind == operation_kind::broadcast && root.peer == 0 && root.size == 2));
  CHECK((root.id == other.id && root.group == world[0].id() && root.communicator == lane[0].id()));
  CHECK((root.in.data() == data[0].data() && root.in.size() == 3 && root.out.empty()));
  CHECK((other.out.data() == data[1].data() && other.in.empty()));
  CHECK(other.in.dtype() == dtype::float32);

  // From another thread, while the loop sleeps; and only the first call counts.
  const std::jthread finisher([&] {
    std::this_thread::sleep_for(5ms);
    for (const auto& op : {root, other}) op.finish();
    root.finish(error(errc::backend_failure));
  });
  for (const auto& call : calls) run_until_end_of(call);
  CHECK((calls[0].succeeded() && calls[1].succeeded()));
}

TEST_CASE_METHOD(with_script, "ranks that start things in opposite orders are given one order") {
  make_world(3);
  const auto first = lanes(1);
  const auto second = lanes(2);
  std::vector<pending<>> all;
  // The other ranks never start this one, and it holds nothing up.
  all.push_back(world[2].lane(3).barrier(eager));
  for (std::size_t rank = 0; rank < 2; ++rank) {
    const int other = 1 - static_cast<int>(rank);
    all.push_back((rank == 0 ? first : second)[rank].barrier(eager));
    all.push_back(world[rank].recv({}, other, eager));
    all.push_back((rank == 0 ? second : first)[rank].barrier(eager));
    all.push_back(world[rank].send({}, other, eager));
  }
  settle();
  CHECK(script->started.size() == 4);  // Sends and receives have not waited for rank 2.
  for (const auto& lane : {second[2], first[2]}) all.push_back(lane.barrier(eager));
  settle();
  std::array<std::vector<std::uint64_t>, 3> ids;
  for (const auto& op : script->started) ids.at(static_cast<std::size_t>(op.rank)).push_back(op.id);
  CHECK((ids[0].size() == 4 && ids[0] == ids[1] && std::ranges::is_sorted(ids[0])));
  CHECK(ids[2] == std::vector(ids[0].begin() + 2, ids[0].end()));
}

TEST_CASE_METHOD(with_script, "what a backend lacks is unsupported, and never reaches it") {
  make_world(2);
  script->lacking = operation_kind::all_reduce;
  std::array<float, 4> data{};
  std::array<observed<>, 2> calls;
  for (std::size_t r = 0; r < 2; ++r) world[r].all_reduce(data, data, calls[r].token());
  settle();
  CHECK(
      calls[0].message() ==
      R"(all_reduce: on rank 0, the backend "scripted" does not support all_reduce(sum) of 4 float32)");
  CHECK((calls[1].failed(errc::unsupported) && script->started.empty()));
  CHECK_FALSE(next_on(world));
}

TEST_CASE_METHOD(with_script, "a backend may take device tensors, if the ranks agree on that") {
  make_world(2);
  std::array<float, 4> data{};
  const auto on = [&](device where) {
    return tensor_view(data.data(), dtype::float32, shape(4), where);
  };
  std::array<observed<>, 5> calls;
  world[0].broadcast(on(device::cuda(0)), 0, calls[0].token());
  world[1].broadcast(on(device::cuda(1)), 0, calls[1].token());
  settle();
  CHECK(script->part_of(1).out.device() == device::cuda(1));
  script->finish_all();
  world[0].lane(1).all_reduce(data, on(device::cuda(0)), calls[2].token());
  world[0].broadcast(on(device::cuda(0)), 0, calls[3].token());
  world[1].broadcast(data, 0, calls[4].token());
  settle();
  CHECK(calls[2].message().ends_with("the input is on host, but the output is on cuda:0"));
  CHECK(calls[4].message().find("of 4 float32 on a GPU with root 0, but") != std::string::npos);
  CHECK(script->started.empty());
}

TEST_CASE_METHOD(with_script,
                 "each group is opened once for each rank, and closed after its lanes") {
  make_world(2);
  std::array<observed<communicator>, 2> parts;
  for (std::size_t r = 0; r < 2; ++r) world[r].split(0, -static_cast<int>(r), parts[r].token());
  settle();
  REQUIRE(script->groups.size() == 4);
  CHECK(script->groups[0].id == world[0].id());
  CHECK(script->groups[3].id == parts[0].value.id());
  CHECK(script->groups[3].members == std::vector{1, 0});
  auto held = lanes(1);
  world.clear();
  for (auto& part : parts) part.value = {};
  CHECK(script->groups.size() == 2);
  held.clear();
  settle();
  CHECK(script->groups.empty());
}

TEST_CASE_METHOD(with_script, "a backend that cannot open a group says why") {
  make_world(2);
  script->failing_rank = 1;
  std::array<observed<communicator>, 2> parts;
  for (std::size_t r = 0; r < 2; ++r) world[r].split(0, 0, parts[r].token());
  settle();
  const std::string cause = R"(on rank 1, the backend "scripted" failed: no licence)";
  CHECK(next_on({parts[0].value, parts[1].value}).message() == "barrier: " + cause);
  CHECK_FALSE(next_on(world));
  CHECK_THROWS_WITH(local_world(ex, 2, using_backend(script)), "local_world: " + cause);
  io.restart();
  CHECK_THROWS_WITH(make_pair_of_ranks(io, linked::by_shm, using_backend(script)),
                    "connect: " + cause);
}

TEST_CASE_METHOD(with_script, "ranks with different backends do not connect") {
  const auto other = std::make_shared<scripted_backend>();
  const int difference = GENERATE(0, 1, 2);
  other->by_id = difference == 1;
  if (difference == 2) other->label = "another";
  const auto reservation = reserve_port(io);
  std::array<observed<communicator>, 2> calls;
  connect(ex, settings_for(0, 2, reservation, using_backend(script)), calls[0].token());
  connect(ex, settings_for(1, 2, reservation, using_backend(difference == 0 ? nullptr : other)),
          calls[1].token());
  io.run();
  CHECK((calls[0].failed(errc::mismatch) && calls[1].failed(errc::mismatch)));
  CHECK(calls[1].message().find(R"(the backend "scripted")") != std::string::npos);
}

TEST_CASE_METHOD(with_script, "however a backend fails on one rank, the others fail too") {
  const bool by_id = GENERATE(false, true);
  make_world(2, by_id);
  const int way = GENERATE(0, 1, 2, 3);
  script->on_start = [&](const backend::operation& op) {
    if (op.rank == 0) return script->started.push_back(op);
    if (way == 0) op.finish(error(std::make_error_code(std::errc::host_unreachable), "no route"));
    if (way == 1) throw std::runtime_error("no route");
    if (way == 2) throw 42;
  };
  const auto calls = barriers_on(lanes(1));
  const std::array causes{"no route", "no route", "an exception of an unknown type",
                          "it was never finished"};
  for (const auto& call : calls) {
    CHECK(call.message() == R"(barrier: on rank 1, the backend "scripted" failed: )" +
                                std::string(causes.at(static_cast<std::size_t>(way))));
    CHECK((call.failed(errc::backend_failure) && call.ranks() == std::vector{1}));
  }
  CHECK(script->cancelled.size() == script->started.size());
  script->on_start = nullptr;
  CHECK((next_on(world) == errc::aborted) == !by_id);
}

TEST_CASE_METHOD(with_script, "an operation ends only when its backend has let go") {
  make_world(2, true);
  script->cancels_at_once = false;
  auto calls = barriers_on(world);
  calls[0].cancel();
  calls[0].cancel();
  settle();
  CHECK(script->cancelled.size() == 2);
  CHECK((calls[0].waits() && calls[1].waits()));
  script->finish_all();  // Its success comes too late.
  settle();
  CHECK((calls[0].failed(errc::cancelled) && calls[1].failed(errc::cancelled)));
  CHECK_FALSE(next_on(world));
}

TEST_CASE_METHOD(with_script, "a receive that the backend has finished ends as its send does") {
  const bool by_id = GENERATE(false, true);
  const int ending = GENERATE(0, 1, 2);
  make_world(2, by_id);
  std::array<std::vector<float>, 2> data{{{1, 2, 3}, {0, 0, 0}}};
  observed<> sent;
  observed<> received;
  world[0].send(data[0], 1, sent.token());
  world[1].recv(data[1], 0, received.token());
  settle();
  script->part_of(1).finish();
  settle();
  CHECK(received.waits());

  if (ending == 1) sent.cancel();
  settle();
  script->part_of(0).finish(ending == 2 ? error(errc::backend_failure) : error());
  settle();
  if (ending == 2) {
    CHECK((sent.failed(errc::backend_failure) && received.failed(errc::backend_failure)));
  } else if (ending == 1 && by_id) {
    CHECK((sent.failed(errc::cancelled) && received.failed(errc::cancelled)));
  } else {
    CHECK((sent.succeeded() && received.succeeded()));
  }
}

TEST_CASE("a dropped pending and a destroyed context wait for the backend to let go") {
  auto io = std::make_unique<asio::io_context>();
  const auto script = std::make_shared<scripted_backend>();
  script->cancels_at_once = false;
  const auto world = local_world(io->get_executor(), 1, using_backend(script));
  pending<> started = world[0].barrier(eager);
  io->poll();
  std::atomic<bool> let_go = false;
  const std::jthread slow([&let_go, op = script->part_of(0)] {
    std::this_thread::sleep_for(20ms);
    let_go = true;
    op.finish();
  });
  GENERATE(false, true) ? io.reset() : static_cast<void>(started = {});
  CHECK(let_go);
  CHECK(script->cancelled.size() == 1);
}

TEST_CASE_METHOD(with_script, "what a backend has been given in order is left to finish") {
  make_world(2);
  const auto lane = lanes(1);
  auto calls = barriers_on(lane);
  const int trouble = GENERATE(0, 1, 2);
  std::vector<pending<>> mismatched;
  if (trouble == 0) calls[0].cancel();
  if (trouble == 1) lane[0].abort();
  if (trouble == 2) {
    for (const int root : {0, 1})
      mismatched.push_back(lane.at(static_cast<std::size_t>(root)).broadcast({}, root, eager));
  }
  settle();
  CHECK(script->cancelled.empty());
  script->finish_all();
  settle();
  CHECK((calls[0].succeeded() && calls[1].succeeded()));
  CHECK_FALSE(next_on(world));
}

TEST_CASE_METHOD(with_script, "failing what is matched by order breaks the group") {
  const bool by_id = GENERATE(false, true);
  make_world(2, by_id);
  const auto lane = lanes(1);
  std::array<observed<>, 2> calls;
  const bool times_out = GENERATE(false, true);
  lane[0].barrier({.timeout = times_out ? 100ms : forever}, calls[0].token());
  lane[1].barrier(calls[1].token());
  settle();
  if (!times_out) world[0].abort();
  for (const auto& call : calls) run_until_end_of(call);
  CHECK(calls[1].message().starts_with(times_out ? "barrier: rank 0 timed out after 100 ms"
                                                 : "barrier: aborted by rank 0"));
  // On a stalled machine the time may be up before the backend has it.
  if (script->started.size() < 2) return;
  CHECK(script->cancelled.size() == 2);
  CHECK(calls[0].message().ends_with(", in the backend") == times_out);
  CHECK((next_on(world) == errc::aborted) == (!by_id || !times_out));
}

TEST_CASE_METHOD(with_script, "a broken group's operations are all cancelled, the newest first") {
  make_world(2);
  std::array<pending<>, 3> sends;
  std::vector<pending<>> receives;
  for (pending<>& send : sends) {
    send = world[0].send({}, 1, eager);
    receives.push_back(world[1].recv({}, 0, eager));
  }
  settle();
  sends[1] = {};
  REQUIRE(script->cancelled.size() == 3);
  CHECK(std::ranges::is_sorted(script->cancelled, std::greater(), &backend::operation::id));
}

TEST_CASE_METHOD(with_script, "aborting a group that is closing ends what its lanes committed to") {
  make_world(2);
  const auto calls = barriers_on(lanes(1));
  observed<> closing;
  world[0].close(closing.token());
  settle();
  world[0].abort();
  settle();
  CHECK((calls[0].failed(errc::aborted) && calls[1].failed(errc::aborted)));
  CHECK(closing.succeeded());
}

TEST_CASE_METHOD(with_script, "a rank that has started and then computes holds up nothing else") {
  asio::io_context busy;
  script->by_id = GENERATE(false, true);
  const auto reservation = reserve_port(io);
  std::array<observed<communicator>, 2> ranks;
  connect(ex, settings_for(0, 2, reservation, using_backend(script)), ranks[0].token());
  connect(busy.get_executor(), settings_for(1, 2, reservation, using_backend(script)),
          ranks[1].token());
  while (ranks[0].waits() || ranks[1].waits()) io.run_for(1ms), busy.run_for(1ms);
  const communicator first = std::move(ranks[0].value);
  const communicator second = std::move(ranks[1].value);
  script->on_start = [](const backend::operation& op) { op.finish(); };

  const std::array computing{second.send({}, 0, eager), second.barrier(eager),
                             second.barrier(eager)};
  std::array<observed<>, 5> calls;
  first.recv({}, 1, calls[0].token());
  first.barrier(calls[1].token());
  first.barrier({.timeout = 5ms}, calls[2].token());
  run_until_end_of(calls[2]);
  CHECK(calls[2].message() == "barrier: rank 0 timed out after 5 ms, waiting for rank 1");
  first.send({}, 0, calls[3].token());
  first.recv({}, 0, calls[4].token());
  settle();
  CHECK((calls[3].succeeded() && calls[4].succeeded()));
  for (const std::size_t i : {0U, 1U}) {
    calls.at(i).cancel();  // Nobody is committed, so it ends at once.
    settle();
    CHECK(calls.at(i).failed(errc::cancelled));
  }
}

TEST_CASE_METHOD(with_script,
                 "a peer that finishes and leaves does not fail what is in the backend") {
  make_world(2, GENERATE(false, true));
  std::array<observed<>, 2> calls;
  world[0].send({}, 1, calls[0].token());
  world[1].recv({}, 0, calls[1].token());
  settle();
  script->part_of(0).finish();
  world[0] = {};
  settle();
  CHECK((calls[0].succeeded() && calls[1].waits()));
  script->finish_all();
  settle();
  CHECK(calls[1].succeeded());
}

TEST_CASE_METHOD(with_script, "the peers hear of a leave before the backend closes the group") {
  make_world(2);
  std::vector<communicator> lane = lanes(1);
  observed<> receiving;
  lane[1].recv({}, 0, receiving.token());
  world[0] = {};
  settle();
  bool had_heard = false;
  script->on_close = [&](const backend::group& /*left*/) {
    settle();  // Stands for a `close` that blocks until the other ranks close.
    had_heard = receiving.failed(errc::closed);
  };
  lane[0] = {};
  script->on_close = nullptr;
  CHECK(had_heard);
}

TEST_CASE("each kind of a backend's operation has its own name") {
  using enum operation_kind;
  std::string names;
  for (const operation_kind kind :
       {all_reduce, reduce, reduce_scatter, broadcast, barrier, all_gather, all_gather_v, gather,
        scatter, all_to_all, all_to_all_v, send, recv})
    names += std::string(to_string(kind)) + ' ';
  CHECK(names ==
        "all_reduce reduce reduce_scatter broadcast barrier all_gather all_gather_v gather "
        "scatter all_to_all all_to_all_v send recv ");
  for (const int value : {-1, 13, 256})
    CHECK(to_string(static_cast<operation_kind>(value)) == "unknown");
}

}  // namespace
}  // namespace convene::test
