#include "core/spin_policy.hpp"

#include <catch2/catch_test_macros.hpp>

namespace convene::test {
namespace {

using namespace std::chrono_literals;

struct waiting_thread {
  using step = core::spin_policy::step;

  /// What a new wait does once it has lasted so long.
  step after(std::chrono::nanoseconds age) {
    const core::time_point since = now += 1us;
    return policy.next(since, now += age);
  }

  void yield_for(std::chrono::nanoseconds away) {
    const core::time_point left = now;
    policy.note_yield(left, now += away);
  }

  core::spin_policy policy{100us};
  core::time_point now{1h};
};

TEST_CASE_METHOD(waiting_thread, "a wait polls, then yields, and then sleeps") {
  CHECK(after(1us) == step::poll);
  CHECK(after(10us) == step::yield);
  CHECK(after(100us) == step::sleep);
  policy = core::spin_policy(0ns);
  CHECK(after(0ns) == step::sleep);
}

TEST_CASE_METHOD(waiting_thread, "a wait yields at once to another rank on its core") {
  yield_for(5us);
  CHECK(after(0ns) == step::yield);
}

TEST_CASE_METHOD(waiting_thread, "slow yields among switches to other ranks stop nothing") {
  for (int i = 1; i <= 50; ++i) yield_for(i % 5 == 0 ? 3ms : 20us);
  CHECK(after(10us) == step::yield);
}

TEST_CASE_METHOD(waiting_thread, "yields stop for a while when they keep taking a time slice") {
  yield_for(3ms);
  CHECK(after(10us) == step::yield);
  yield_for(3ms);
  CHECK(after(10us) == step::poll);
  now += 1s;
  CHECK(after(10us) == step::yield);
}

TEST_CASE_METHOD(waiting_thread, "a thread that cannot yield stops spinning if that never pays") {
  for (int i = 0; i < 2; ++i) yield_for(3ms);
  for (int i = 0; i < 3; ++i) REQUIRE(after(100us) == step::sleep);
  CHECK(after(10us) == step::sleep);
  int trials = 0;
  for (int i = 0; i < 64 && trials == 0; ++i) trials += after(10us) == step::poll ? 1 : 0;
  CHECK(trials == 1);
  CHECK(after(10us) == step::poll);
}

}  // namespace
}  // namespace convene::test
