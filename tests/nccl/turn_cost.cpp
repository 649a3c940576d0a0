// Counts what a call inside a turn costs, on the stand-in. It is a program of its own, since it
// replaces `operator new`.

#include <asio/detached.hpp>
#include <asio/io_context.hpp>
#include <asio/use_future.hpp>

#include <convene/connect.hpp>

#include "cuda/library.hpp"
#include "nccl/queues.hpp"
#include "stand_in/control.hpp"
#include "support/shortage.hpp"

namespace convene::test {
namespace {

constexpr long rounds = 50;
constexpr long calls_in_a_round = 7;

struct rank_state {
  explicit rank_state(communicator own) : world(std::move(own)), gpu(gpu_of(world)), stream(gpu) {}

  void make_calls() {
    const int peer = next_rank(world);
    held.all_reduce(small, small, reduce_op::max);
    held.reduce(small, small, 0, reduce_op::max);
    held.reduce_scatter(large, small, reduce_op::max);
    held.broadcast(small, 1);
    held.all_gather(small, large);
    held.all_to_all(large, exchanged);
    held.send_recv(batch().send(large, peer).recv(exchanged, peer));
  }

  std::uint64_t messages() const {
    return world.counters().messages_sent + world.counters().control_messages_sent;
  }

  const communicator world;
  const device gpu;
  const test_stream stream;
  const tensor small = filled(world.rank(), gpu, 10);
  const tensor large = filled(world.rank(), gpu, 20);
  const tensor exchanged = filled(0, gpu, 20);
  turn held;
};

step take_turn(rank_state& self) {
  const device_queue queue = co_await open_test_queue(self.world);
  self.held = co_await queue.take_turn({.stream = self.stream});
}

void count_calls(rank_state& self) {
  const long cuda_calls = counter("cuda_calls", self.gpu);
  const long launches = counter("launches_on_loop", self.gpu);
  const std::uint64_t messages = self.messages();
  mark_loop(true);
  memory.failures = 1;
  const error e = refusal_of([&self] {
    for (long round = 0; round < rounds; ++round) self.make_calls();
  });
  memory.failures = 0;
  mark_loop(false);
  EXPECT_IN(e.message(), !e && !memory.has_struck);
  EXPECT(counter("cuda_calls", self.gpu) == cuda_calls);
  EXPECT_IN("on the caller's own thread",
            counter("launches_on_loop", self.gpu) == launches + rounds * calls_in_a_round);
  EXPECT(self.messages() == messages);
}

void run() {
  decltype(&stand_in_is_inside) is_inside = nullptr;
  cuda::library(cuda::runtime::source, "").resolve(is_inside, "stand_in_is_inside");
  memory.is_exempt = is_inside;

  asio::io_context io;
  const auto world = local_world(io.get_executor(), 2, gpu_config(0));
  std::array ranks{rank_state(world[0]), rank_state(world[1])};
  for (rank_state& rank : ranks) asio::co_spawn(io, take_turn(rank), asio::detached);
  while (!ranks[0].held || !ranks[1].held) EXPECT(io.run_one() == 1);

  // The loop stands still from here until the kernels have run.
  for (rank_state& rank : ranks) {
    const using_gpu current(rank.gpu);
    count_calls(rank);
  }
  for (const rank_state& rank : ranks) EXPECT(value_of(rank.exchanged, rank.stream) == 1);

  std::array done{ranks[0].held.finish(asio::use_future), ranks[1].held.finish(asio::use_future)};
  io.run();
  for (std::future<void>& each : done) each.get();
}

}  // namespace
}  // namespace convene::test

int main() try { convene::test::run(); } catch (const std::exception& e) {
  std::fprintf(stderr, "%s\n", e.what());
  return 1;
}
