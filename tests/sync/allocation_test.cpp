// Each allocation of a barrier's or a condition's calls fails in turn.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <convene/convene.hpp>

#include "support/filling.hpp"
#include "support/loop.hpp"
#include "support/shortage.hpp"

namespace convene::test {
namespace {

/// A party of a `reduce_barrier`, whose handler allocates nothing.
struct reducer {
  reducer(int own, std::size_t count) : number(own), input(count, 1 << own) {}

  void arrive(const reduce_barrier& r) {
    r.wait(0, number, input, asio::bind_cancellation_slot(signal.slot(), [this](error e, tensor t) {
             outcome = std::move(e);
             sum = std::move(t);
           }));
  }

  int number;
  std::vector<int> input;
  asio::cancellation_signal signal;
  std::optional<error> outcome;
  tensor sum;
};

TEST_CASE("any allocation may fail in a round of a barrier", "[sync]") {
  for (long k = 0; true; ++k) {
    CAPTURE(k);
    asio::io_context io;
    barrier both(io.get_executor(), 2);
    std::array<std::optional<error>, 2> outcomes;
    memory = {.successes = k, .failures = 1};
    for (auto& outcome : outcomes)
      both.wait({.timeout = 20ms}, [&outcome](error e, std::size_t) { outcome = std::move(e); });
    io.run();
    if (!std::exchange(memory, {}).has_struck) break;
    const bool has_failed =
        outcomes[0] == errc::limit_exceeded || outcomes[1] == errc::limit_exceeded;
    REQUIRE((outcomes[0] && outcomes[1]));
    REQUIRE((has_failed || (succeeded(outcomes[0]) && succeeded(outcomes[1]))));
  }
}

TEST_CASE("any allocation may fail while a party leaves a reduction", "[sync]") {
  const auto leaver = GENERATE(as<std::size_t>(), 0, 2);  // Party 2 does the reducing.
  const int failures = GENERATE(1, 3);
  for (long k = 0; true; ++k) {
    CAPTURE(leaver, failures, k);
    asio::io_context io;
    const reduce_barrier r(io.get_executor(), 3);
    constexpr std::size_t many_slices = 500'000;
    std::array<reducer, 3> parties{{{0, many_slices}, {1, many_slices}, {2, many_slices}}};
    for (reducer& p : parties) p.arrive(r);
    memory = {.successes = k, .failures = failures};
    parties.at(leaver).signal.emit(asio::cancellation_type::terminal);
    const bool ended = run_until(io, [&] {
      return std::ranges::all_of(parties, [](const reducer& p) { return p.outcome.has_value(); });
    });
    const bool struck = std::exchange(memory, {}).has_struck;
    REQUIRE(ended);
    for (const reducer& p : parties)
      REQUIRE((p.outcome == errc::cancelled || (struck && p.outcome == errc::limit_exceeded)));
    if (!struck) break;
  }
}

TEST_CASE("any allocation may fail while a round fails without one of its parties", "[sync]") {
  for (long k = 0; true; ++k) {
    CAPTURE(k);
    asio::io_context io;
    const reduce_barrier r(io.get_executor(), 3);
    reducer first(0, 1);
    reducer different(1, 2);
    reducer late(2, 1);
    first.arrive(r);
    memory = {.successes = k, .failures = 1};
    different.arrive(r);
    io.poll();
    const bool struck = std::exchange(memory, {}).has_struck;
    late.arrive(r);
    io.restart();
    io.poll();
    // Either the round has failed for all, or only `different` has, and the others wait together.
    REQUIRE(different.outcome);
    REQUIRE((first.outcome == errc::mismatch) == (late.outcome == errc::mismatch));
    if (!struck) {
      REQUIRE(late.outcome == errc::mismatch);
      break;
    }
  }
}

TEST_CASE("any allocation may fail in the abort of a barrier", "[sync]") {
  for (long k = 0; true; ++k) {
    CAPTURE(k);
    asio::io_context io;
    const reduce_barrier r(io.get_executor(), 1);
    memory = {.successes = k, .failures = 1};
    r.abort();
    const bool struck = std::exchange(memory, {}).has_struck;
    reducer next(0, 1);
    next.arrive(r);
    io.run();
    REQUIRE(r.broken());
    REQUIRE((next.outcome == errc::aborted || (struck && next.outcome == errc::limit_exceeded)));
    if (!struck) break;
  }
}

TEST_CASE("any allocation may fail in a wait that is cancelled while its predicate runs",
          "[sync]") {
  for (long k = 0; true; ++k) {
    CAPTURE(k);
    asio::io_context io;
    const condition changed(io.get_executor());
    mutex::guard guard;
    changed.lock([&guard](const error&, mutex::guard held) { guard = std::move(held); });
    io.run();
    asio::cancellation_signal signal;
    std::optional<error> outcome;
    const auto cancels = [&] {
      signal.emit(asio::cancellation_type::terminal);
      memory = {.successes = k, .failures = 1};
      return false;
    };
    changed.wait(guard, cancels, asio::bind_cancellation_slot(signal.slot(), store_in(outcome)));
    const bool ended = run_until(io, [&] { return outcome.has_value(); });
    const bool struck = std::exchange(memory, {}).has_struck;
    REQUIRE(ended);
    REQUIRE((outcome == errc::cancelled || (struck && outcome == errc::limit_exceeded)));
    if (!struck) break;
  }
}

TEST_CASE("any allocation may fail in a wait that passes its notification on", "[sync]") {
  for (long k = 0; true; ++k) {
    CAPTURE(k);
    asio::io_context io;
    const condition changed(io.get_executor());
    std::array<mutex::guard, 3> guards;
    const auto lock = [&](mutex::guard& guard) {
      changed.lock([&guard](const error&, mutex::guard held) { guard = std::move(held); });
      REQUIRE(run_until(io, [&] { return static_cast<bool>(guard); }));
    };
    int tests = 0;
    const auto gives_up_when_notified = [&] {
      if (++tests == 2) {
        guards[0].unlock();
        memory = {.successes = k, .failures = 1};
      }
      return false;
    };
    std::optional<error> first;
    std::optional<error> second;
    lock(guards[0]);
    changed.wait(guards[0], gives_up_when_notified, store_in(first));
    lock(guards[1]);
    changed.wait(guards[1], store_in(second));
    lock(guards[2]);
    changed.notify();
    guards[2].unlock();
    io.restart();
    io.poll();
    const bool struck = std::exchange(memory, {}).has_struck;
    REQUIRE((first && second));
    if (!struck) break;
  }
}

}  // namespace
}  // namespace convene::test
