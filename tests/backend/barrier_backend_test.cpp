// What the barrier backend has beyond the contract, which tests/contract runs on it.

#include <map>

#include "support/calls.hpp"
#include "support/pairs.hpp"

namespace convene::test {
namespace {

struct with_barrier_backend : one_loop {
  with_barrier_backend() {
    settings.backend = data_backend;
    world = local_world(ex, 2, settings);
  }

  /// Runs the operation that each letter names. Gives '.' if both ranks succeed, 'F' if both fail.
  std::string outcomes_of(const std::string& calls) {
    std::string letters;
    for (const char which : calls) {
      std::array<std::array<int, 1>, 2> data{{{1}, {2}}};
      std::array<observed<>, 2> ends;
      for (std::size_t r = 0; r < 2; ++r) {
        const std::map<char, decltype(world[r].barrier())> choices{
            {'a', world[r].all_reduce(data[r], data[r])},
            {'b', world[r].barrier()},
            {'l', world[r].lane(1).barrier()},
            {'s', r == 0 ? world[0].send(data[0], 1) : world[1].recv(data[1], 0)}};
        choices.at(which)(ends[r].token());
      }
      for (const auto& end : ends) run_until_end_of(end);
      CHECK(ends[0].succeeded() == ends[1].succeeded());
      if (!ends[0].succeeded()) CHECK(data[0][0] + data[1][0] == 3);
      if (!ends[0].succeeded()) last_error = *ends[1].outcome;
      letters += ends[0].succeeded() ? '.' : 'F';
    }
    return letters;
  }

  std::shared_ptr<barrier_backend> data_backend = std::make_shared<barrier_backend>(ex);
  config settings;
  std::vector<communicator> world;
  error last_error;
};

TEST_CASE_METHOD(with_barrier_backend, "it fails the operations that are chosen, and no others") {
  data_backend->fail({.kind = operation_kind::all_reduce, .skip = 1, .times = 2});
  CHECK(outcomes_of("ababsaa") == "..F..F.");
  CHECK(last_error == errc::backend_failure);

  data_backend->fail({.skip = 2, .times = 2});
  CHECK(outcomes_of("sbsab") == "..FF.");

  data_backend->fail({.kind = operation_kind::recv});
  data_backend->fail({.times = 0});
  data_backend->fail({.communicator = world[0].lane(1).id()});
  world[1].lane(1).abort();
  CHECK(outcomes_of("bssll") == ".F.F.");

  data_backend->fail({.rank = 1}, error(errc::peer_lost, "the cable is out"));
  CHECK(outcomes_of("aa") == "F.");
  CHECK((last_error == errc::peer_lost && last_error.ranks()[0] == 1));
  CHECK(last_error.message() ==
        R"(all_reduce: on rank 1, the backend "barrier" failed: the cable is out)");
}

TEST_CASE_METHOD(with_barrier_backend, "a delayed operation is late, and then right") {
  data_backend->delay({.kind = operation_kind::all_reduce, .rank = 1}, 30ms);
  const auto start = std::chrono::steady_clock::now();
  CHECK(outcomes_of("a") == ".");
  CHECK(std::chrono::steady_clock::now() - start >= 30ms);
}

TEST_CASE_METHOD(with_barrier_backend, "one that is delayed for ever holds up no other") {
  data_backend->delay({}, forever);
  data_backend->delay({}, forever);
  std::array<observed<>, 2> stuck;
  for (std::size_t r = 0; r < 2; ++r) world[r].barrier(stuck[r].token());
  CHECK(outcomes_of("asb") == "...");
  stuck[1].cancel();
  io.restart();
  io.run();  // It returns, so nothing is left of the delay.
  CHECK((stuck[0].failed(errc::cancelled) && stuck[1].failed(errc::cancelled)));
  CHECK(outcomes_of("a") == ".");
}

TEST_CASE_METHOD(with_barrier_backend, "a cancellation in mid-reduction reaches all as itself") {
  std::array data{std::vector<int>(1 << 20), std::vector<int>(1 << 20)};
  int cancellations = 0;
  for (int handlers = 0; handlers < 120; handlers += 6) {
    std::array<observed<>, 2> ends;
    for (std::size_t r = 0; r < 2; ++r) world[r].all_reduce(data[r], data[r], ends[r].token());
    io.restart();
    for (int i = 0; i < handlers; ++i) io.poll_one();
    // So many frames precede the cancellation's that the barrier's own error arrives first.
    const communicator noise = world[0].lane(2);
    for (int i = 0; i < 10000; ++i) noise.send({}, 1, asio::detached);
    ends[0].cancel();
    run_until_end_of(ends[1]);
    noise.abort();
    static_cast<void>(world[1].lane(2));
    CHECK(outcomes_of("b") == ".");
    run_until_end_of(ends[0]);
    cancellations += ends[1].succeeded() ? 0 : 1;
    if (!ends[1].succeeded()) CHECK(ends[1].message() == "all_reduce: cancelled by rank 0");
  }
  CHECK(cancellations > 0);
}

TEST_CASE_METHOD(with_barrier_backend, "two worlds that share it do not share rounds") {
  auto second = local_world(ex, 2, settings);
  CHECK(second[0].id() != world[0].id());
  std::array<std::array<int, 1>, 4> data{{{1}, {10}, {2}, {20}}};
  std::vector<pending<>> started;
  for (const communicator& rank : {world[0], second[0], world[1], second[1]})
    started.push_back(rank.all_reduce(data.at(started.size()), data.at(started.size()), eager));
  io.run();
  CHECK(data == std::array<std::array<int, 1>, 4>{{{3}, {30}, {3}, {30}}});

  second[0].abort();
  second.clear();
  CHECK(outcomes_of("asb") == "...");
}

TEST_CASE_METHOD(with_barrier_backend, "a send ends only once its receive has started") {
  std::array<observed<>, 2> ends;
  world[0].send({}, 1, ends[0].token());
  CHECK(outcomes_of("b") == ".");
  CHECK(ends[0].waits());
  world[1].recv({}, 0, ends[1].token());
  for (const auto& end : ends) run_until_end_of(end);
  CHECK(ends[0].succeeded());
}

TEST_CASE_METHOD(with_barrier_backend, "it serves ranks that connect, if they share it") {
  world = make_pair_of_ranks(io, every_link(), settings);
  CHECK(outcomes_of("asl") == "...");

  const auto reservation = reserve_port(io);
  std::array<observed<communicator>, 2> apart;
  for (const int rank : {0, 1}) {
    settings.backend = std::make_shared<barrier_backend>(ex);
    connect(ex, settings_for(rank, 2, reservation, settings),
            apart.at(static_cast<std::size_t>(rank)).token());
  }
  for (const auto& call : apart) run_until_end_of(call);
  world = {apart[0].value, apart[1].value};
  CHECK(outcomes_of("as") == "FF");
  CHECK(last_error == errc::unsupported);
  CHECK(last_error.message().ends_with("must be in one process and share the object"));
}

TEST_CASE("the barrier backend and its world may lose their contexts in either order") {
  std::array<std::unique_ptr<asio::io_context>, 2> io{std::make_unique<asio::io_context>(),
                                                      std::make_unique<asio::io_context>()};
  const std::size_t backend_io = GENERATE(0U, 1U);
  const std::size_t first_to_go = GENERATE(0U, 1U);
  const auto data_backend = std::make_shared<barrier_backend>(io[backend_io]->get_executor());
  config settings;
  settings.backend = data_backend;
  const auto world = local_world(io[0]->get_executor(), 2, settings);
  data_backend->delay({}, forever);
  std::array<observed<>, 4> calls;
  for (std::size_t i = 0; i < 2; ++i) world[i].barrier(calls[i].token());
  for (const auto& context : io) context->poll();
  io[first_to_go].reset();
  if (!io[0] || backend_io == 0) {
    CHECK((calls[0].waits() && calls[1].waits()));
    return;
  }
  for (std::size_t i = 0; i < 2; ++i) world[i].barrier(calls[2 + i].token());
  io[0]->run();
  CHECK((calls[0].failed(errc::backend_failure) && calls[2].failed(errc::closed)));
}

}  // namespace
}  // namespace convene::test
