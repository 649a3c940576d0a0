// Cancelling and aborting operations that are on the GPU. These run on real GPUs too, where a
// stalled producer keeps one rank's kernel from starting, and so the others' from ending.

#include <unistd.h>

#include <csignal>

#include <asio/cancel_after.hpp>

#include "nccl/device.hpp"
#include "support/process.hpp"

namespace convene::test {
namespace {

/// An all-reduce that every rank has launched, and that the last holds up.
struct held_sum {
  explicit held_sum(const communicator& world)
      : data(filled(1, gpu_of(world))), producer(gpu_of(world)), idle(gpu_of(world)) {}

  step launch(communicator group, communicator world, options opts = {}) {
    co_await expect_gpus_usable(group);
    if (world.rank() == world.size() - 1) producer.stall();
    opts.stream = producer;
    sum = group.all_reduce(data, data, opts, eager);
    co_await sum.enqueued(idle);
    co_await world.barrier();
  }

  const tensor data;
  test_stream producer;
  const test_stream idle;
  pending<> sum;
};

GPU_SCENARIO(cancelling_or_aborting_a_lane_waits_for_a_launched_operation) {
  held_sum held(world);
  const communicator lane = world.lane(1);
  co_await held.launch(lane, world);
  lane.abort();
  asio::steady_timer later(co_await asio::this_coro::executor, 50ms);
  later.async_wait([&held](asio::error_code) { held.producer.resume(); });
  co_await held.sum.wait(asio::cancel_after(1ms));
  EXPECT(value_of(held.data) == world.size());
  co_await later.async_wait(asio::as_tuple);
  co_await expect_gpus_usable(world);
}

/// Every rank fails, the last only once its GPU has let go. Only that group is lost.
step expect_safe_end(communicator world, communicator group, held_sum& held, std::string cause) {
  const error broken = co_await group.failed();
  EXPECT_ERROR(broken, errc::aborted, cause);
  if (world.rank() == world.size() - 1) {
    co_await pause(100ms);
    EXPECT_IN("while the GPU has the buffers", !held.sum.ready());
    held.producer.resume();
  }
  const error e = co_await outcome_of(held.sum.wait());
  EXPECT_IN("after an abort", e.message().find(cause) != std::string_view::npos);
  const error later = co_await outcome_of(group.all_reduce(held.data, held.data));
  EXPECT_ERROR(later, errc::aborted, cause);
  co_await expect_gpus_usable(world);
  co_await expect_gpus_usable(co_await group.shrink());
}

GPU_SCENARIO(a_timeout_aborts_a_kernel) {
  const communicator group = co_await world.split(0, 0);
  held_sum held(world);
  const options opts{.timeout = world.rank() == 0 ? 1s : forever};
  co_await held.launch(group, world, opts);
  co_await expect_safe_end(world, group, held, "rank 0 timed out after 1 s, in the backend");
}

GPU_SCENARIO(aborting_a_group_aborts_its_kernel) {
  const communicator group = co_await world.split(0, 0);
  held_sum held(world);
  co_await held.launch(group, world);
  if (world.rank() == 0) group.abort();
  co_await expect_safe_end(world, group, held, "aborted by rank 0");
}

/// A small host collective takes the fast path, and must still get its deadline.
GPU_SCENARIO(a_dropped_operation_leaves_host_timeouts_working) {
  const communicator alone = co_await world.split(world.rank(), 0);
  co_await expect_gpus_usable(alone);
  const communicator lane = world.lane(1);
  co_await lane.barrier();
  if (world.rank() == 0 && world.size() > 1) {
    const tensor data = filled(1, gpu_of(world));
    test_stream producer(gpu_of(world));
    producer.stall(100ms);
    pending<> dropped = alone.all_reduce(data, data, {.stream = producer}, eager);
    co_await dropped.enqueued(producer);
    dropped = {};
    EXPECT_IN("once the buffers are free", producer.expired());
    const error e = co_await outcome_of(lane.barrier({.timeout = 20ms}));
    EXPECT_ERROR(e, errc::timed_out, "rank 0 timed out");
  }
  // The others send nothing until then.
  for (int peer = 1; peer < world.size(); ++peer) {
    if (world.rank() == 0) co_await world.send({}, peer);
    if (world.rank() == peer) co_await world.recv({}, 0);
  }
}

/// Ranks are processes, and the last dies.
NAMED_GPU_SCENARIO(a_rank_dies_in_a_kernel) {
  const int victim = world.size() - 1;
  const communicator others = co_await world.split(world.rank() == victim ? -1 : 0, 0);
  if (others) co_await expect_gpus_usable(others);
  const communicator group = co_await world.split(0, 0);
  held_sum held(world);
  co_await held.launch(group, world);
  co_await report_to(world, victim);
  if (world.rank() == victim) kill(getpid(), SIGKILL);
  const error e = co_await outcome_of(held.sum.wait());
  EXPECT_ERROR(e, errc::peer_lost, fmt::format("rank {} was lost", victim));
  co_await expect_gpus_usable(others);
  co_await expect_gpus_usable(co_await group.shrink());
  say("survived");
}

}  // namespace
}  // namespace convene::test
