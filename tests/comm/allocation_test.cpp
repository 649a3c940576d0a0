// Each allocation of some operations fails in turn.

#include <deque>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <convene/convene.hpp>

#include "support/filling.hpp"
#include "support/loop.hpp"
#include "support/pairs.hpp"
#include "support/shortage.hpp"

namespace convene::test {
namespace {

tensor all_of(int value, std::size_t count) {
  tensor made(dtype::int32, shape(count));
  fill_with(made.as<int>(), value);
  return made;
}

bool is_all(const tensor& data, int value) {
  return !data.empty() && holds_only(data.as<int>(), value);
}

strided_view halves_swapped(const tensor& t) {
  return blocks(tensor_view(t.data(), t.dtype(), shape(2, t.size() / 2)), {1, 0});
}

/// One rank's part. It is made in advance, so that only the library allocates during the shortage.
struct part {
  part(communicator own, std::size_t count)
      : world(std::move(own)), in(all_of(world.rank() + 1, count)), out(all_of(0, count)) {}

  /// A handler that keeps the error, and whether a success had the right result.
  template <class Check>
  auto ending(Check is_right) {
    return [this, is_right](error e, auto... result) {
      ++calls;
      wrong = !e && !is_right(result...);
      outcome = std::move(e);
    };
  }
  auto ending() {
    return ending([](const auto&...) { return true; });
  }
  auto ending_with_the_value() {
    return ending([](const bundle& got) { return is_all(got.at(0), 1); });
  }

  communicator world;
  bool is_first = world.rank() == 0;
  tensor in;
  tensor out;
  bundle value = bundle().add("x", in);
  channel values{world, 0, 0, {1}};
  std::vector<int> numbers = std::vector(is_first ? 5 : 0, 1);
  strided_view scattered_in = halves_swapped(in);
  strided_view scattered_out = halves_swapped(out);
  shards have = is_first ? shards().add("x", scattered_in) : shards();
  shards want = shards().add("x", scattered_out);
  plan compiled;
  asio::cancellation_signal signal;
  error outcome;
  int calls = 0;
  bool wrong = false;
};

using starter = void (*)(part&);

void start_sum(part& p) {
  const auto handler = p.ending([&p] { return is_all(p.out, 3); });
  p.world.all_reduce(p.in, p.out, asio::bind_cancellation_slot(p.signal.slot(), handler));
}

void start_eagerly(part& p) {
  p.world.all_reduce(p.in, p.out, eager).wait(p.ending([&p] { return is_all(p.out, 3); }));
}

void start_broadcast(part& p) {
  broadcast_bundle(p.world, p.value, 0, eager).wait(p.ending_with_the_value());
}

void start_send(part& p) {
  p.is_first ? p.world.send(p.in, 1, {.timeout = 1h}, p.ending())
             : p.world.recv(p.out, 0, p.ending([&p] { return is_all(p.out, 1); }));
}

void start_bundle(part& p) {
  p.is_first ? send_bundle(p.world, p.value, 1, p.ending())
             : recv_bundle(p.world, 0, p.ending_with_the_value());
}

void start_keyed(part& p) {
  constexpr std::string_view key = "a key that is too long for a short string";
  p.is_first ? send_keyed(p.world, key, p.value, 1, p.ending())
             : recv_keyed(p.world, key, any_rank, p.ending_with_the_value());
}

void start_write(part& p) {
  p.is_first ? p.values.write(p.value, p.ending()) : p.values.read(p.ending_with_the_value());
}

void start_gather(part& p) {
  all_gather_list(p.world, p.in, p.ending([](const auto& all) { return is_all(all.at(1), 2); }));
}

void start_uneven_gather(part& p) {
  const std::array counts{p.in.size(), std::size_t{0}};
  const const_tensor_view own(p.in.data(), dtype::int32, shape(p.is_first ? p.in.size() : 0));
  p.world.all_gather_v(own, p.out, counts, p.ending([&p] { return is_all(p.out, 1); }));
}

void start_value(part& p) {
  const auto is_right = [](const std::vector<int>& got) { return std::ranges::count(got, 1) == 5; };
  broadcast_value(p.world, std::move(p.numbers), 0, p.ending(is_right));
}

void start_rows(part& p) {
  const std::array counts{p.is_first ? 0 : p.in.size(), p.is_first ? p.in.size() : 0};
  all_to_all_rows(p.world, p.in, counts, p.ending([&p](const received_rows& got) {
    return is_all(got.rows, p.is_first ? 2 : 1);
  }));
}

void start_strided_sum(part& p) {
  p.world.all_reduce(p.scattered_in, p.scattered_out, p.ending([&p] { return is_all(p.out, 3); }));
}

void start_receive_from_any(part& p) {
  p.is_first ? p.world.send(p.scattered_in, 1, p.ending())
             : recv_any(p.world, p.scattered_out,
                        p.ending([&p](int sender) { return sender == 0 && is_all(p.out, 1); }));
}

void start_reshard(part& p) {
  reshard(p.world, p.have, p.want, p.ending([&p] { return is_all(p.out, 1); }));
}

void start_split(part& p) {
  p.world.split(0, 0, p.ending([](const communicator& made) { return made.size() == 2; }));
}

void start_shrink(part& p) { p.world.shrink(p.ending()); }

void start_agree(part& p) { p.world.agree(true, p.ending()); }

void start_execution(part& p) {
  if (!p.is_first) return p.compiled.serve(p.ending());
  p.compiled.execute(p.in, [&p](error e, std::vector<tensor> sums) {
    p.ending([](const auto& all) { return is_all(all.at(0), 2); })(std::move(e), std::move(sums));
    p.compiled.close([](const error&) {});
  });
}

void compile_a_sum(asio::io_context& io, std::deque<part>& parts) {
  const auto same = [](const tensor& in) { return in; };
  graph g;
  const node x = g.input();
  g.output(g.all_reduce({g.task(0, same, x), g.task(1, same, x)}));
  for (part& p : parts)
    compile(p.world, g, 0, [&p](const error&, const plan& made) { p.compiled = made; });
  REQUIRE(run_until(io, [&] { return parts[0].compiled && parts[1].compiled; }));
}

error outcome_of_barrier(asio::io_context& io, const communicator& rank) {
  std::optional<error> outcome;
  rank.barrier({.timeout = 0s}, store_in(outcome));
  REQUIRE(run_until(io, [&] { return outcome.has_value(); }));
  return outcome.value_or(error());
}

/// Returns false if there was no k-th allocation. A longer shortage begins after the initiating
/// calls, which may throw if it lasts.
bool survive_shortage(starter start, std::size_t count, linked how, const config& settings, long k,
                      int failures) {
  asio::io_context io;
  std::deque<part> parts;
  for (communicator& rank : make_pair_of_ranks(io, how, settings))
    parts.emplace_back(std::move(rank), count);
  if (start == start_execution) compile_a_sum(io, parts);

  memory = {.successes = k, .failures = failures == 1 ? 1 : 0};
  for (part& p : parts) start(p);
  if (failures > 1) memory.failures = failures;
  const bool ended = run_until(io, [&] { return parts[0].calls > 0 && parts[1].calls > 0; });
  const bool struck = std::exchange(memory, {}).has_struck;

  CAPTURE(parts[0].outcome.message(), parts[1].outcome.message());
  REQUIRE(ended);
  for (const part& p : parts) {
    REQUIRE((p.calls == 1 && !p.wrong));
    // To tell a peer why takes room on its link: large frames fill a socket, and an in-process link
    // allocates.
    const bool may_lack_room =
        how == linked::in_process ? failures > 1 : how != linked::by_shm && count > 2;
    const bool lacks_cause = p.outcome == errc::peer_lost && may_lack_room;
    REQUIRE((!p.outcome || (struck && (p.outcome == errc::limit_exceeded || lacks_cause))));
    // A rank is blamed only if it has failed itself.
    const communicator& peer = parts[p.is_first ? 1 : 0].world;
    if (p.outcome.message().find("was lost") != std::string_view::npos)
      REQUIRE(outcome_of_barrier(io, peer).message() == "barrier: out of memory");
  }
  int closed = 0;
  for (const part& p : parts) p.world.close([&](const error& e) { closed += e ? 0 : 1; });
  REQUIRE(run_until(io, [&] { return closed == 2; }));
  return struck;
}

void fail_each_allocation(starter start, const config& settings = {}) {
  const auto [how, count, failures] =
      GENERATE(table<linked, std::size_t, int>({{linked::in_process, 2, 1},
                                                {linked::in_process, 20000, 3},
                                                {linked::by_shm, 2, 3},
                                                {linked::by_shm, 20000, 1},
                                                {linked::by_epoll, 2, 1},
                                                {linked::by_uring, 100000, 1}}));
  for (long k = 0;; ++k) {
    CAPTURE(how, count, failures, k);
    if (!survive_shortage(start, count, how, settings, k, failures)) break;
  }
}

TEST_CASE("any allocation may fail in a reduction") {
  fail_each_allocation(start_sum, with_every_algorithm());
}
TEST_CASE("any allocation may fail in a wait") { fail_each_allocation(start_eagerly); }
TEST_CASE("any allocation may fail in a send") { fail_each_allocation(start_send); }
TEST_CASE("any allocation may fail in a bundle") { fail_each_allocation(start_bundle); }
TEST_CASE("any allocation may fail in a keyed transfer") { fail_each_allocation(start_keyed); }
TEST_CASE("any allocation may fail in a channel") { fail_each_allocation(start_write); }
TEST_CASE("any allocation may fail in a broadcast") { fail_each_allocation(start_broadcast); }
TEST_CASE("any allocation may fail in a gather") {
  fail_each_allocation(GENERATE(&start_gather, &start_uneven_gather));
}
TEST_CASE("any allocation may fail in a broadcast of a value") {
  fail_each_allocation(start_value);
}
TEST_CASE("any allocation may fail in an exchange of rows") { fail_each_allocation(start_rows); }
TEST_CASE("any allocation may fail with strided views") {
  fail_each_allocation(GENERATE(&start_strided_sum, &start_receive_from_any, &start_reshard));
}
TEST_CASE("any allocation may fail in a split") { fail_each_allocation(start_split); }
TEST_CASE("any allocation may fail in a graph") { fail_each_allocation(start_execution); }
TEST_CASE("any allocation may fail in a shrink") { fail_each_allocation(start_shrink); }
TEST_CASE("any allocation may fail in an agree") { fail_each_allocation(start_agree); }

}  // namespace
}  // namespace convene::test
