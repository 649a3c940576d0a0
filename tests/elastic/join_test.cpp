#include <catch2/generators/catch_generators.hpp>

#include "elastic/door.hpp"

namespace convene::test {
namespace {

/// A group of two that admits a lone process.
struct admitting : with_a_door {
  void begin_admit(const options& opts = {}) {
    group[0].admit(next_request(), 0, opts, admitted[0].handler());
    group[1].admit({}, 0, opts, admitted[1].handler());
  }

  void check_that_the_group_works() {
    std::array<std::optional<error>, 2> met;
    for (std::size_t rank = 0; rank < 2; ++rank) group[rank].barrier(store_in(met[rank]));
    REQUIRE(run_until(io, [&] { return met[0] && met[1]; }));
    CHECK((succeeded(met[0]) && succeeded(met[1])));
  }

  std::vector<communicator> group = local_world(io.get_executor(), 2);
  std::array<awaited<communicator>, 2> admitted;
  awaited<communicator> joined;
};

TEST_CASE_METHOD(with_a_door, "two lone processes pair, under each security") {
  config settings;
  settings.security = GENERATE(security_kind::encrypt, security_kind::none);
  settings.link = GENERATE(link_kind::shm, link_kind::tcp);
  settings.rank = settings.size = 5;  // Neither side reads them.
  open(settings);
  awaited<communicator> joined;
  awaited<communicator> admitted;
  join(io.get_executor(), where, "", joined.handler());
  const join_request request = next_request();
  door = {};
  request.admit(admitted.handler());
  io.run();
  REQUIRE((succeeded(joined.failure) && succeeded(admitted.failure)));
  CHECK((admitted.value.rank() == 0 && joined.value.rank() == 1 && joined.value.size() == 2));
  CHECK(joined.value.transport(0) == (settings.link == link_kind::shm ? "shm" : "tcp"));
  CHECK((joined.value.id() == admitted.value.id() && joined.value.counters().started == 0));
}

TEST_CASE_METHOD(admitting, "an admit is one operation, and the new world keeps the settings") {
  config settings;
  settings.flight_recorder = 10;
  group = local_world(io.get_executor(), 2, settings);
  join(io.get_executor(), where, "", joined.handler());
  begin_admit();
  REQUIRE(group[0].pending_operations().size() == 1);
  CHECK(group[0].pending_operations()[0].name == "admit");
  wait_for(admitted[0], admitted[1], joined);
  CHECK((group[1].counters().started == 1 && group[1].counters().succeeded == 1));
  CHECK(group[1].recent_operations().at(0).name == "admit");

  std::array<awaited<bool>, 3> answers;
  admitted[0].value.agree(true, answers[0].handler());
  admitted[1].value.agree(true, answers[1].handler());
  joined.value.agree(true, answers[2].handler());
  wait_for(answers[0], answers[1], answers[2]);
  CHECK(admitted[1].value.recent_operations().at(0).name == "agree");
  CHECK(joined.value.recent_operations().empty());
}

TEST_CASE_METHOD(admitting, "the new epoch is above those of both groups") {
  awaited<communicator> shrunk;
  local_world(io.get_executor(), 1)[0].shrink(shrunk.handler());
  wait_for(shrunk);
  shrunk.value.join(where, "", joined.handler());
  begin_admit();
  wait_for(admitted[0], admitted[1], joined);
  CHECK((admitted[0].value.epoch() == 2 && joined.value.epoch() == 2));
}

TEST_CASE_METHOD(admitting, "groups whose settings differ are not merged") {
  where.algorithm = algorithm_kind::gloo;
  join(io.get_executor(), where, "", joined.handler());
  begin_admit();
  wait_for(admitted[0], admitted[1], joined);
  check_error(*admitted[1].failure, errc::mismatch, "joining group has CONVENE_ALGORITHM=gloo");
  check_error(*joined.failure, errc::mismatch, "this group has CONVENE_ALGORITHM=gloo");
  check_that_the_group_works();
}

TEST_CASE_METHOD(admitting, "a bad argument of admit fails it on every member") {
  const bool is_on_root = GENERATE(false, true);
  join(io.get_executor(), where, "", joined.handler());
  join_request request = next_request();
  group[0].admit({}, 0, admitted[0].handler());
  group[1].admit(std::move(request), is_on_root ? 0 : 2, admitted[1].handler());
  wait_for(admitted[0], admitted[1], joined);
  check_error(*admitted[0].failure, errc::invalid_argument, "the root's request is empty");
  check_error(*joined.failure, errc::invalid_argument,
              is_on_root ? "only the root may pass" : "the root is 2");
  check_that_the_group_works();
}

TEST_CASE_METHOD(admitting, "a timeout names the member that has not called admit") {
  join(io.get_executor(), where, "", joined.handler());
  group[0].admit(next_request(), 0, {.timeout = 5ms}, admitted[0].handler());
  wait_for(admitted[0], joined);
  check_error(*admitted[0].failure, errc::timed_out, "waiting for rank 1");
  check_error(*joined.failure, errc::timed_out, "in the admitting group: rank 0 timed out");
  CHECK(joined.failure->ranks().empty());
}

TEST_CASE_METHOD(admitting, "a timeout says so if the caller is stuck") {
  asio::io_context stuck;
  const pending<communicator> joining = join(stuck.get_executor(), where, "", eager);
  awaited<join_request> accepted;
  door.accept(accepted.handler());
  while (!accepted.failure) {
    stuck.poll();
    io.poll();
  }
  group[0].admit(std::move(accepted.value), 0, {.timeout = 300ms}, admitted[0].handler());
  group[1].admit({}, 0, admitted[1].handler());
  wait_for(admitted[0], admitted[1]);
  check_error(*admitted[1].failure, errc::timed_out, "waiting for the joining group");
  check_that_the_group_works();
}

TEST_CASE_METHOD(admitting, "a caller outlasts an admit on a broken or closed group") {
  join(io.get_executor(), where, "", joined.handler());
  const errc how = GENERATE(errc::aborted, errc::closed);
  how == errc::aborted ? group[0].abort() : group[0].close(asio::detached);
  begin_admit();
  wait_for(admitted[0], admitted[1]);
  CHECK(*admitted[0].failure == how);
  group = local_world(io.get_executor(), 2);
  admitted = {};
  begin_admit();
  wait_for(admitted[0], admitted[1], joined);
  CHECK(joined.value.size() == 3);
}

TEST_CASE_METHOD(with_a_door, "a group's join times out on all its members") {
  std::array<awaited<communicator>, 3> joined;
  const std::vector<communicator> group = local_world(io.get_executor(), 3);
  const std::size_t impatient = GENERATE(0U, 1U, 2U);
  for (std::size_t rank = 0; rank < 3; ++rank)
    group[rank].join(where, "", {.timeout = rank == impatient ? 50ms : 1h}, joined[rank].handler());
  wait_for(joined[0], joined[1], joined[2]);
  for (const auto& member : joined) check_error(*member.failure, errc::timed_out, "after 50 ms");
}

/// A group of two admits a third process, whose loop the test runs by hand.
struct with_a_slow_newcomer : with_a_door {
  with_a_slow_newcomer() {
    where.spin = 0s;
    join(slow.get_executor(), where, "", outcomes[2].handler());
    awaited<join_request> accepted;
    door.accept(accepted.handler());
    while (!accepted.failure) step();
    group[0].admit(std::move(accepted.value), 0,
                   asio::bind_cancellation_slot(stop.slot(), outcomes[0].handler()));
    group[1].admit({}, 0, outcomes[1].handler());
  }

  /// Lets the group do all that it can, and then the newcomer one thing. Returns 1 if it did.
  int step() {
    io.restart();
    io.run_for(200us);
    slow.restart();
    return static_cast<int>(slow.poll_one());
  }

  asio::io_context slow;
  std::vector<communicator> group = local_world(io.get_executor(), 2);
  asio::cancellation_signal stop;
  std::array<awaited<communicator>, 3> outcomes;
};

TEST_CASE("a rank that gives up during the vote leaves the others with one outcome") {
  int steps = 0;
  for (with_a_slow_newcomer t; !t.outcomes[2].failure;) steps += t.step();
  // The newcomer stalls ever earlier, until it has stalled before its vote.
  for (int stall = steps, failures = 0; failures < 2; --stall) {
    with_a_slow_newcomer t;
    for (int done = 0; done < stall && !t.outcomes[2].failure;) done += t.step();
    t.io.run_for(5ms);
    t.stop.emit(asio::cancellation_type::terminal);
    t.wait_for(t.outcomes[0]);
    while (!t.outcomes[1].failure || !t.outcomes[2].failure) t.step();
    CAPTURE(stall, t.outcomes[1].message(), t.outcomes[2].message());
    CHECK(succeeded(t.outcomes[1].failure) == succeeded(t.outcomes[2].failure));
    failures += succeeded(t.outcomes[2].failure) ? 0 : 1;
  }
}

TEST_CASE("a join or an admit may be dropped at any step") {
  const std::ptrdiff_t descriptors = entries_in("/proc/self/fd");
  for (int steps = 0, finished = 0; finished == 0; steps += 1 + steps / 16) {
    admitting t;
    pending<communicator> joining = join(t.io.get_executor(), t.where, "", eager);
    pending<communicator> first = t.group[0].admit(t.next_request(), 0, eager);
    t.group[1].admit({}, 0, t.admitted[1].handler());
    for (int step = 0; step < steps && !joining.ready(); ++step) t.io.run_one();
    finished = joining.ready() ? 1 : 0;
    (steps % 2 == 0 ? joining : first) = {};
    t.wait_for(t.admitted[1]);
    t.check_that_the_group_works();
  }
  CHECK(entries_in("/proc/self/fd") == descriptors);
}

TEST_CASE("destroying an executor ends the joins and the accepts that run on it") {
  const std::ptrdiff_t descriptors = entries_in("/proc/self/fd");
  for (int steps = 0, finished = 0; finished == 0; steps += 1 + steps / 16) {
    admitting t;
    join(t.io.get_executor(), t.where, "", t.joined.handler());
    t.begin_admit();
    t.door.accept(asio::detached);
    for (int step = 0; step < steps && !t.joined.failure; ++step) t.io.run_one();
    finished = t.joined.failure ? 1 : 0;
  }
  CHECK(entries_in("/proc/self/fd") == descriptors);
}

}  // namespace
}  // namespace convene::test
