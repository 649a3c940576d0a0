// Handlers that are queued together send their frames together. Nothing may get stuck by that.

#include <future>
#include <thread>

#include <catch2/catch_test_macros.hpp>

#include "support/pairs.hpp"

namespace convene::test {
namespace {

using namespace std::chrono_literals;

/// Rank 1 has a thread, which is asleep in a receive. The test runs rank 0's loop.
struct sleeping_receiver : ranks_apart {
  sleeping_receiver() : ranks_apart(with_either_link()) {
    received = world[1].recv(value, 0, {.timeout = 20s}, asio::use_future);
    loops[1].run_for(20ms);
    thread = std::jthread([this] { loops[1].run(); });
  }

  /// Queues the handlers together: their sends are refused at once.
  template <class... Handlers>
  void run_as_a_batch(Handlers... handlers) {
    (world[0].send({}, -1, [handlers](const error&) { handlers(); }), ...);
    loops[0].run();
  }

  bool arrives() { return received.wait_for(10s) == std::future_status::ready; }

  const std::array<int, 1> sent{7};
  std::array<int, 1> value{};
  std::future<void> received;
  std::jthread thread;
};

TEST_CASE_METHOD(sleeping_receiver, "a send from a batch has left when its handler is called") {
  bool has_arrived = false;
  run_as_a_batch([&] { world[0].send(sent, 1, [&](const error&) { has_arrived = arrives(); }); },
                 [] {}, [] {});
  CHECK(has_arrived);
  CHECK(value == sent);
}

TEST_CASE_METHOD(sleeping_receiver, "an eager operation does not wait for the rest of its batch") {
  pending<> sending;
  bool has_arrived = false;
  run_as_a_batch(
      [&] {
        sending = world[0].send(sent, 1, eager);
        has_arrived = arrives();
      },
      [] {});
  CHECK(has_arrived);
}

TEST_CASE_METHOD(sleeping_receiver, "a long handler ends the wait of its batch's frames") {
  bool has_arrived = false;
  run_as_a_batch(
      [&] {
        world[0].send(sent, 1, asio::detached);
        std::this_thread::sleep_for(50us);
      },
      [&] { has_arrived = arrives(); }, [] {});
  CHECK(has_arrived);
}

TEST_CASE("the peers hear of a lane that a batch drops") {
  asio::io_context io;
  const auto world = make_pair_of_ranks(io, every_link());
  communicator lane = world[0].lane(1);
  auto waiting = world[1].lane(1).barrier({.timeout = 20s}, asio::as_tuple(asio::use_future));
  world[0].send({}, -1, [&](const error&) { lane = {}; });
  world[0].send({}, -1, [](const error&) {});
  io.run();
  CHECK(std::get<0>(waiting.get()) == errc::closed);
}

TEST_CASE("a long timeout counts from the call, even if the loop is not running") {
  asio::io_context io;
  const auto world = local_world(io.get_executor(), 2);
  const auto start = std::chrono::steady_clock::now();
  auto first = world[0].recv({}, 1, {.timeout = 1s}, asio::as_tuple(asio::use_future));
  std::this_thread::sleep_for(900ms);
  // If the first counted from now, this would end before it.
  auto second = world[0].recv({}, 1, {.timeout = 600ms}, asio::as_tuple(asio::use_future));
  while (first.wait_for(0s) != std::future_status::ready) io.run_one();
  CHECK(std::chrono::steady_clock::now() - start >= 1s);
  CHECK(second.wait_for(0s) != std::future_status::ready);
  CHECK(std::get<0>(first.get()) == errc::timed_out);
}

}  // namespace
}  // namespace convene::test
