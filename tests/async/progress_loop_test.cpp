#include "async/progress_loop.hpp"

#include <asio/io_context.hpp>
#include <catch2/catch_test_macros.hpp>

namespace convene::test {
namespace {

using namespace std::chrono_literals;
using async::cancel_reason;

/// Records what it is told, and stays in its set.
struct recording_op final : async::operation {
  explicit recording_op(std::chrono::nanoseconds limit,
                        std::shared_ptr<detail::cancel_state> link = nullptr)
      : operation(limit, std::move(link)) {}

  void cancel(cancel_reason reason) override {
    reasons.push_back(reason);
    was_dropping = detail::is_dropping();
  }
  std::chrono::nanoseconds soft_timeout() const noexcept override {
    return soft_timeouts < soft_rounds ? soft : forever;
  }
  void on_soft_timeout() override { ++soft_timeouts; }
  std::optional<operation_record> describe() const override { return record; }
  std::vector<int> waiting_for() override { return {7}; }

  std::chrono::nanoseconds soft = forever;
  std::optional<operation_record> record;
  std::vector<cancel_reason> reasons;
  int soft_rounds = 1;
  int soft_timeouts = 0;
  bool was_dropping = false;
};

constexpr core::time_point at(std::chrono::seconds time) { return core::time_point(time); }

TEST_CASE("a set reports an operation's soft timeout and its deadline, each once") {
  async::operation_set set;
  recording_op op(10s);
  op.soft = 2s;
  set.add(op, core::never);
  CHECK(set.next_due() == core::never);
  CHECK(set.schedule_new(at(100s)));
  CHECK(set.next_due() == at(102s));

  set.expire(at(109s));
  CHECK((op.soft_timeouts == 1 && op.reasons.empty() && set.next_due() == at(110s)));
  set.expire(at(110s));
  set.expire(at(999s));
  CHECK((op.soft_timeouts == 1 && op.reasons == std::vector{cancel_reason::timed_out}));
  CHECK((set.next_due() == core::never && !set.empty()));

  set.set_deadline(op, at(1000s));
  set.expire(at(1000s));
  CHECK(op.reasons.size() == 2);
}

TEST_CASE("a further soft timeout counts from the last one, and never passes the deadline") {
  async::operation_set set;
  recording_op op(10s);
  op.soft = 3s;
  op.soft_rounds = 3;
  set.add(op, core::never);
  set.schedule_new(at(100s));
  set.expire(at(104s));
  CHECK((op.soft_timeouts == 1 && set.next_due() == at(107s)));
  set.expire(at(108s));
  CHECK((op.soft_timeouts == 2 && set.next_due() == at(110s)));
}

TEST_CASE(
    "a deadline counts from the start, and a short one does not queue behind new operations") {
  async::operation_set set;
  recording_op slow(10s);
  recording_op quick(1ms);
  set.add(slow, at(1s));
  set.add(quick, at(20s));
  CHECK(set.next_due() == at(20s) + 1ms);
  set.schedule_new(at(5s));
  CHECK(set.next_due() == at(11s));
}

TEST_CASE("a set schedules and expires a bounded number at once, and forgets what is destroyed") {
  async::operation_set set;
  std::list<recording_op> ops;
  for (int i = 0; i < 5000; ++i) set.add(ops.emplace_back(1s), core::never);
  CHECK_FALSE(set.schedule_new(at(1s)));
  while (!set.schedule_new(at(1s))) continue;
  set.expire(at(2s));
  CHECK((ops.front().reasons.size() == 1 && ops.back().reasons.empty()));
  while (set.next_due() != core::never) set.expire(at(2s));
  CHECK(ops.back().reasons.size() == 1);
  ops.clear();
  CHECK(set.empty());
}

TEST_CASE("a set lists the oldest operations that have a record") {
  async::operation_set set;
  std::list<recording_op> ops;
  for (std::uint32_t tag = 0; tag < 4; ++tag) {
    set.add(ops.emplace_back(forever), tag == 1 ? at(5s) : core::never);
    if (tag > 0) ops.back().record.emplace().tag = tag;
  }
  std::vector<operation_record> records;
  set.list(records, 2, at(9s));
  REQUIRE(records.size() == 2);
  CHECK((records[0].tag == 1 && records[0].started == at(5s)));
  CHECK((records[1].tag == 2 && records[1].started == at(9s)));
  CHECK(records[1].waiting_for == std::vector{7});
}

/// Writes a bracket at each end of an entry.
struct logging_loop final : async::progress_loop {
  explicit logging_loop(asio::io_context& io) : progress_loop(io.get_executor()) {}
  using progress_loop::attach;

  bool begin_entry() override {
    log += '[';
    return !refuses;
  }
  void end_entry() override { log += ']'; }
  bool needs_polling() const override { return false; }
  void fail(const error& /*cause*/) noexcept override { log += '!'; }

  std::string log;
  bool refuses = false;
};

struct with_loop {
  with_loop() { loop->attach(); }

  recording_op& start(std::chrono::nanoseconds timeout, asio::cancellation_slot slot = {}) {
    recording_op& op = ops.emplace_back(timeout, loop->connect(slot, detail::terminal_or_partial));
    loop->submit([&] { loop->operations.add(op, core::clock::now()); });
    return op;
  }

  asio::io_context io;
  std::shared_ptr<logging_loop> loop = std::make_shared<logging_loop>(io);
  std::list<recording_op> ops;
};

TEST_CASE_METHOD(with_loop, "work, cancellations, timeouts and listings all run as entries") {
  loop->enter([&] {
    loop->enter([&] { loop->log += 'b'; });
    loop->log += 'a';
  });
  CHECK(std::exchange(loop->log, "") == "[a][b]");

  asio::cancellation_signal signal;
  const recording_op& op = start(1ms, signal.slot());
  signal.emit(asio::cancellation_type::total);
  signal.emit(asio::cancellation_type::terminal);
  while (op.reasons.size() < 2) REQUIRE(io.run_one_for(60s) > 0);
  std::vector<operation_record> records;
  loop->list_operations(records, 1);
  CHECK(op.reasons == std::vector{cancel_reason::requested, cancel_reason::timed_out});
  CHECK(std::exchange(loop->log, "") == "[][][]");

  loop->refuses = true;
  loop->enter_and_wait([&] { loop->log += 'c'; });
  CHECK(loop->log == "[");
}

TEST_CASE_METHOD(with_loop, "a signal for an operation that has ended does nothing") {
  asio::cancellation_signal signal;
  start(forever, signal.slot());
  loop->submit([&] { ops.clear(); });
  const recording_op& next = start(forever);
  signal.emit(asio::cancellation_type::terminal);
  CHECK(next.reasons.empty());
}

TEST_CASE_METHOD(with_loop, "a drop is not mistaken for part of the work that it finds deferred") {
  std::array<asio::cancellation_signal, 2> signals;
  const recording_op& dropped = start(forever, signals[0].slot());
  const recording_op& cancelled = start(forever, signals[1].slot());
  const core::drop_scope dropping(true);
  signals[0].emit(asio::cancellation_type::terminal);
  loop->enter([&] {
    const core::drop_scope as_another_thread(false);
    signals[1].emit(asio::cancellation_type::terminal);
  });
  CHECK((dropped.reasons == std::vector{cancel_reason::dropped} && dropped.was_dropping));
  CHECK((cancelled.reasons == std::vector{cancel_reason::requested} && !cancelled.was_dropping));
}

}  // namespace
}  // namespace convene::test
