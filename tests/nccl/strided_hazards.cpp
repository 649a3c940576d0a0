// Failures and drops while a strided operation is between its copies, provoked in the stand-in.

#include "nccl/two_ranks.hpp"

namespace convene::test {
namespace {

/// A sum whose elements are in reverse order, in two blocks.
both start_strided_sum(const two_ranks& ranks, const options& on_second = {}) {
  both sum;
  for (std::size_t r = 0; r < 2; ++r) {
    const tensor& data = sum.data[r];
    const strided_view halves = blocks(
        tensor_view(data.data(), data.dtype(), shape(2, data.size() / 2), data.device()), {1, 0});
    sum.parts[r] = ranks[r].all_reduce(halves, halves, r == 1 ? on_second : options(), eager);
  }
  return sum;
}

/// Returns once the second GPU's launch thread waits for the sum's stalled kernel, to unpack it.
asio::awaitable<both> start_held_strided_sum(two_ranks ranks) {
  const long kernels = counter("kernels", second_gpu);
  set_knob("hold_kernels", second_gpu, 1);
  both sum = start_strided_sum(ranks);
  co_await until_counter("kernels", second_gpu, kernels + 1);
  const long queries = counter("queries_off_loop", second_gpu);
  co_await until("while the kernel is not polled",
                 [&] { return counter("queries_off_loop", second_gpu) != queries; });
  co_return sum;
}

STAND_IN_SCENARIO(an_error_is_noticed_while_a_strided_operation_waits_to_unpack) {
  const two_ranks ranks = co_await warm_pair();
  const long stops = counter("stops", second_gpu);
  const both sum = co_await start_held_strided_sum(ranks);
  set_knob("async_error", second_gpu, 3);
  co_await until_counter("stops", second_gpu, stops + 1);
  co_await sum.fail("NCCL reports");
  set_knob("async_error", second_gpu, 0);
  set_knob("hold_kernels", second_gpu, 0);
}

STAND_IN_SCENARIO(a_strided_operation_fails_without_waiting_for_an_idle_gpu) {
  const two_ranks ranks = co_await warm_pair();
  const two_ranks others = co_await warm_pair();
  const long stops = counter("stops", second_gpu);
  const both sum = co_await start_held_strided_sum(ranks);
  // The abort is to come during a health check, which is just before failed groups are retired.
  set_knob("poll_delay_us", second_gpu, 30000);
  co_await pause(20ms);
  const both behind = start_sum(others);
  ranks[1].abort();
  set_knob("poll_delay_us", second_gpu, 0);
  co_await until_counter("stops", second_gpu, stops + 1);
  // The other group's kernel is stalled too, so the GPU is not idle.
  co_await until("beside another group's kernel", [&] { return sum.parts[1].ready(); });
  EXPECT(!behind.parts[1].ready());
  set_knob("hold_kernels", second_gpu, 0);
  co_await sum.fail("aborted by rank 1");
  co_await behind.succeed();
}

STAND_IN_SCENARIO(a_drop_behind_a_strided_operation_waits_for_its_producer) {
  const two_ranks ranks = co_await warm_pair();
  test_stream producer(second_gpu);
  both behind;
  producer.stall(500ms);
  const both ahead = start_strided_sum(ranks, {.stream = producer});
  for (std::size_t r = 0; r < 2; ++r)
    behind.parts[r] = ranks[r].all_reduce(behind.data[r], behind.data[r], eager);
  // Each barrier lets the ranks take a step of their agreement, until both have committed.
  for (int steps = 0; steps < 10; ++steps) {
    const pending<> other = ranks[0].barrier(eager);
    co_await ranks[1].barrier();
    co_await other.wait();
  }
  behind.parts[1] = {};
  co_await ahead.succeed();
  co_await check_sum(ranks);
}

/// Copies behind a kernel that waits for a peer could fill CUDA's queue.
STAND_IN_SCENARIO(a_strided_send_to_oneself_is_not_packed_behind_a_kernel) {
  const two_ranks ranks = co_await warm_pair();
  const tensor from = filled(5, second_gpu, 2);
  const tensor to = filled(0, second_gpu, 2);
  const both ahead = co_await start_held_sum(ranks);
  const long allocations = counter("allocations", second_gpu);
  const pending<> receiving = ranks[1].recv(to, 1, eager);
  const pending<> sending = ranks[1].send(blocks(from, {1, 0}), 1, eager);
  co_await pause(30ms);
  EXPECT(counter("allocations", second_gpu) <= allocations);
  set_knob("hold_kernels", second_gpu, 0);
  co_await ahead.succeed();
  co_await sending.wait();
  co_await receiving.wait();
  EXPECT(value_of(to) == 5);
}

}  // namespace
}  // namespace convene::test
