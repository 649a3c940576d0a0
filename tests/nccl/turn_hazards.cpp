// What a turn must survive, with faults that only the stand-in can be told to have.

#include <asio/cancel_after.hpp>
#include <asio/detached.hpp>
#include <asio/io_context.hpp>
#include <asio/use_future.hpp>

#include "nccl/queues.hpp"
#include "nccl/two_ranks.hpp"

namespace convene::test {
namespace {

/// Both ranks' ends of a queue, and of a turn on it.
struct both_queues {
  step open(two_ranks ranks) {
    std::vector<pending<device_queue>> parts;
    for (const communicator& rank : ranks)
      parts.push_back(open_queue(rank, {.max_bytes = test_max_bytes}, eager));
    queues = co_await wait_all(parts);
  }

  step take(std::chrono::nanoseconds timeout = 30s) {
    pending<turn> other = queues[1].take_turn({.timeout = timeout, .stream = streams[1]}, eager);
    turns[0] = co_await queues[0].take_turn({.timeout = timeout, .stream = streams[0]});
    turns[1] = co_await std::move(other).wait();
  }

  /// Adds a sum to each turn, and finishes them.
  both finish_with_sum() {
    both sum;
    for (std::size_t r = 0; r < 2; ++r) {
      turns[r].all_reduce(sum.data[r], sum.data[r]);
      sum.parts[r] = turns[r].finish(eager);
    }
    return sum;
  }

  void synchronize() const {
    using_gpu(first_gpu)->api.synchronize(streams[0]);
    using_gpu(second_gpu)->api.synchronize(streams[1]);
  }

  std::array<test_stream, 2> streams{test_stream(first_gpu), test_stream(second_gpu)};
  std::vector<device_queue> queues;
  std::array<turn, 2> turns;
};

STAND_IN_SCENARIO(nothing_else_is_launched_until_a_turn_has_run) {
  const two_ranks ranks = co_await warm_pair();
  both_queues q;
  co_await q.open(ranks);
  co_await q.take();
  const long launches = counter("launches", second_gpu);
  const both behind = start_sum(ranks);
  co_await pause(30ms);
  EXPECT_IN("during a turn", counter("launches", second_gpu) == launches);

  const long kernels = counter("kernels", second_gpu);
  q.streams[1].stall();
  const both sum = q.finish_with_sum();
  co_await pause(30ms);
  EXPECT_IN("ahead of a turn's kernel", counter("kernels", second_gpu) == kernels);
  q.streams[1].resume();
  co_await sum.succeed();
  co_await behind.succeed();
}

STAND_IN_SCENARIO(a_turn_waits_for_the_kernels_ahead_of_it) {
  const two_ranks ranks = co_await warm_pair();
  both_queues q;
  co_await q.open(ranks);
  const both ahead = co_await start_held_sum(ranks);
  std::vector<pending<turn>> taking(2);
  for (std::size_t r = 0; r < 2; ++r) taking[r] = q.queues[r].take_turn(eager);
  co_await pause(30ms);
  EXPECT_IN("behind a kernel", !taking[0].ready() && !taking[1].ready());
  set_knob("hold_kernels", second_gpu, 0);
  co_await ahead.succeed();
  co_await wait_all(taking);
}

STAND_IN_SCENARIO(no_rank_succeeds_over_a_kernel_that_nccl_has_failed) {
  const two_ranks ranks = co_await warm_pair();
  both_queues q;
  co_await q.open(ranks);
  co_await q.take();
  set_knob("hold_kernels", second_gpu, 1);
  set_knob("async_error", second_gpu, 2);
  const both sum = q.finish_with_sum();
  co_await sum.fail("NCCL reports");
  q.synchronize();
  set_knob("async_error", second_gpu, 0);
  set_knob("hold_kernels", second_gpu, 0);
  co_await check_sum(ranks);
}

STAND_IN_SCENARIO(a_failed_launch_is_reported_by_finish) {
  const two_ranks ranks = co_await warm_pair();
  both_queues q;
  co_await q.open(ranks);
  co_await q.take();
  set_knob("fail_launch", second_gpu, 1);
  const both sum = q.finish_with_sum();
  co_await sum.fail("fail_launch is set");
  q.synchronize();
  set_knob("fail_launch", second_gpu, 0);
  co_await check_sum(ranks);
}

/// The loop itself is blocked in the call, so it cannot be what notices the timeout.
STAND_IN_SCENARIO(a_caller_that_is_blocked_on_a_full_queue_is_freed_at_the_timeout) {
  const two_ranks ranks = co_await warm_pair();
  if (!can_revoke()) co_return;
  both_queues q;
  co_await q.open(ranks);
  const tensor data = filled(1, first_gpu);
  co_await q.take(500ms);
  set_knob("queue_depth", first_gpu, 4);
  for (int call = 0; call < 8; ++call) q.turns[0].all_reduce(data, data);
  set_knob("queue_depth", first_gpu, 1024);
  const both sum = q.finish_with_sum();
  for (const error& e : co_await sum.outcomes())
    EXPECT_IN(e.message(), e == errc::timed_out || e == errc::aborted);
  q.synchronize();
  co_await check_sum(ranks);
}

/// As when an exception unwinds past a turn and then its stream.
STAND_IN_SCENARIO(a_loop_that_waits_for_a_dropped_turns_stream_is_freed_at_the_timeout) {
  const two_ranks ranks = co_await warm_pair();
  both_queues q;
  co_await q.open(ranks);
  const tensor data = filled(1, first_gpu);
  co_await q.take(500ms);
  q.turns[0].all_reduce(data, data);
  q.turns = {};
  q.synchronize();
  co_await check_sum(ranks);
}

/// A world of one rank on the first GPU, which is not the loop's current device.
communicator world_of_one(const asio::any_io_executor& executor, config settings = {}) {
  settings.cuda_device = first_gpu.index();
  return local_world(executor, 1, settings)[0];
}

STAND_IN_SCENARIO(a_queue_of_one_rank_uses_its_own_gpus_default_stream) {
  const device_queue queue =
      co_await open_queue(world_of_one(co_await asio::this_coro::executor), {.max_bytes = 1 << 22});
  EXPECT_IN("of the warm-up", counter("cached_bytes", first_gpu) < 1 << 22);
  const tensor data = filled(1, first_gpu);
  turn held = co_await queue.take_turn();
  held.all_reduce(data, data);
  co_await held.finish();
}

/// It leaks a communicator, which other scenarios would count.
NAMED_GPU_SCENARIO(a_revoked_queue_is_not_freed_before_its_graph) {
  set_knob("allow_leaks", first_gpu, 1);
  const communicator alone = world_of_one(co_await asio::this_coro::executor);
  const device_queue queue = co_await open_test_queue(alone);
  const tensor data = filled(1, first_gpu);
  const test_stream stream(first_gpu);
  turn held = co_await queue.take_turn({.timeout = 500ms, .stream = stream});
  const test_graph graph(held, first_gpu, [&] { held.all_reduce(data, data); });
  const long revokes = counter("revokes", first_gpu);
  set_knob("hold_kernels", first_gpu, 1);
  set_knob("queue_depth", first_gpu, 2);
  for (int call = 0; call < 4; ++call) held.all_reduce(data, data);
  set_knob("queue_depth", first_gpu, 1024);
  set_knob("hold_kernels", first_gpu, 0);
  const error e = co_await outcome_of(held.finish());
  EXPECT_IN(e.message(), e == errc::timed_out && counter("revokes", first_gpu) == revokes + 1);
  co_await pause(50ms);
  co_await expect_queue_usable(co_await open_test_queue(alone), first_gpu);
}

STAND_IN_SCENARIO(a_send_to_oneself_can_be_dropped_before_its_setup) {
  const two_ranks ranks = co_await warm_pair();
  const two_ranks group = co_await split_both(ranks);
  both_queues q;
  co_await q.open(ranks);
  const std::array data{filled(1, first_gpu), filled(0, first_gpu)};
  co_await q.take();
  {
    const std::array dropped{group[0].send(data[0], 0, eager), group[0].recv(data[1], 0, eager)};
    co_await pause(20ms);
  }
  const both sum = q.finish_with_sum();
  co_await sum.succeed();
}

STAND_IN_SCENARIO(a_setup_that_nobody_waits_for_has_a_deadline) {
  config settings;
  settings.timeout = settings.connect_timeout = 2s;
  const communicator alone = world_of_one(co_await asio::this_coro::executor, settings);
  const communicator group = co_await alone.split(0, 0);
  const device_queue queue = co_await open_queue(alone, {.max_bytes = 0});
  const tensor data = filled(1, first_gpu);
  turn held = co_await queue.take_turn({.timeout = forever});
  const error e = co_await outcome_of(group.all_reduce(data, data, {.timeout = 20ms}));
  EXPECT_ERROR(e, errc::timed_out, "waiting for NCCL to initialise");
  const error cause = co_await group.failed();
  EXPECT_ERROR(cause, errc::aborted, "timed out after 2 s");
  co_await held.finish();
}

STAND_IN_SCENARIO(opening_a_queue_can_be_given_up_at_any_step) {
  for (const char* knob : {"hold_init", "hold_launches", "hold_kernels"}) {
    const two_ranks ranks = co_await warm_pair();
    if (!can_revoke() && knob == std::string_view("hold_launches")) continue;
    set_knob(knob, second_gpu, 1);
    pending<device_queue> other = open_queue(ranks[1], {.max_bytes = 8}, eager);
    auto [e, none] =
        co_await open_queue(ranks[0], {.max_bytes = 8}, asio::cancel_after(200ms, asio::as_tuple));
    EXPECT_ERROR(e, errc::cancelled, "rank 0");
    auto [theirs, neither] = co_await std::move(other).wait(asio::as_tuple);
    EXPECT_IN(knob, theirs);
    co_await until_counter("communicators", first_gpu, 1);
    co_await until_counter("communicators", second_gpu, 1);
    set_knob(knob, second_gpu, 0);
    co_await check_sum(ranks);
  }
}

STAND_IN_SCENARIO(a_closed_queue_leaves_nothing_on_the_gpu) {
  const two_ranks ranks = co_await warm_pair();
  const long aborts = counter("aborts", second_gpu);
  both_queues q;
  co_await q.open(ranks);
  EXPECT_IN("for the world and the queue", counter("communicators", second_gpu) == 2);
  co_await q.take();
  q.queues.clear();
  const both sum = q.finish_with_sum();
  co_await sum.succeed();
  const std::array keep_running{ranks[0].failed(eager), ranks[1].failed(eager)};
  q.turns = {};
  co_await until_counter("communicators", second_gpu, 1);
  EXPECT(counter("aborts", second_gpu) == aborts);
}

STAND_IN_SCENARIO(a_turn_that_ends_inside_a_capture_fails) {
  const two_ranks ranks = co_await warm_pair();
  both_queues q;
  co_await q.open(ranks);
  co_await q.take();
  both ends;
  using_gpu(second_gpu).check(cuda_calls().begin_capture(q.streams[1], cuda::relaxed_capture));
  for (std::size_t r = 0; r < 2; ++r) ends.parts[r] = q.turns[r].finish(eager);
  void* graph = nullptr;
  using_gpu(second_gpu).check(cuda_calls().end_capture(q.streams[1], &graph));
  using_gpu(second_gpu).check(cuda_calls().destroy_graph(graph));
  co_await ends.fail("captur");
}

STAND_IN_SCENARIO(destroying_the_context_ends_open_and_running_turns) {
  for (const bool finishes : {false, true}) {
    const tensor data = filled(1, first_gpu);
    both_queues q;
    {
      asio::io_context io;
      const two_ranks ranks = local_world(io.get_executor(), 2, gpu_config(first_gpu.index()));
      auto opened = asio::co_spawn(io, q.open(ranks), asio::use_future);
      io.run();
      opened.get();
      auto taken = asio::co_spawn(io, q.take(), asio::use_future);
      for (io.restart(); taken.wait_for(0s) != std::future_status::ready;) io.run_one();
      q.turns[0].all_reduce(data, data);
      if (finishes) q.turns[0].finish(asio::detached);
      io.poll();
    }
    q.turns[1].all_reduce({}, {});
    q.synchronize();
    q.turns = {};
    q.queues.clear();
    co_await until_counter("communicators", first_gpu, 0);
  }
}

}  // namespace
}  // namespace convene::test
