// When NCCL's communicators are made, stopped and destroyed, on the stand-in.

#include <memory>
#include <thread>

#include <asio/io_context.hpp>

#include <convene/send_recv.hpp>

#include "nccl/launch_thread.hpp"
#include "nccl/two_ranks.hpp"

namespace convene::test {
namespace {

constexpr device third_gpu = device::cuda(3);

step check_transfer(communicator from, communicator to) {
  const tensor sent = filled(5, device::cuda(*from.cuda_device()));
  const tensor taken = filled(0, device::cuda(*to.cuda_device()));
  const pending<> sending = from.send(sent, to.rank(), eager);
  co_await to.recv(taken, from.rank());
  co_await sending.wait();
  EXPECT(value_of(taken) == 5);
}

STAND_IN_SCENARIO(a_group_initialises_at_its_first_device_collective) {
  const two_ranks ranks = co_await warm_pair();
  const long inits = counter("inits", second_gpu);
  set_knob("hold_init", second_gpu, 1);
  const two_ranks group = co_await split_both(ranks);
  const auto shrinking = ranks[1].shrink(eager);
  const communicator shrunk = co_await ranks[0].shrink();
  const pending<> barrier = group[1].barrier(eager);
  co_await group[0].barrier();
  co_await check_sum(ranks);
  EXPECT(counter("inits", second_gpu) == inits);

  const both early = start_sum(group, {.timeout = 200ms});
  co_await early.fail("waiting for NCCL to initialise");
  set_knob("hold_init", second_gpu, 0);
  const two_ranks lanes{group[0].lane(1), group[1].lane(1)};
  co_await check_sum(lanes);
  co_await check_transfer(group[1], group[0]);
  EXPECT(counter("inits", second_gpu) == inits + 1);
}

STAND_IN_SCENARIO(a_first_transfer_needs_only_its_two_ends) {
  const auto ranks = local_world(co_await asio::this_coro::executor, 3, gpu_config(1));
  std::vector<pending<communicator>> parts;
  parts.reserve(ranks.size());
  for (const communicator& rank : ranks) parts.push_back(rank.split(0, 0, eager));
  const std::vector<communicator> group = co_await wait_all(parts);
  for (const device gpu : {second_gpu, third_gpu}) co_await until_counter("communicators", gpu, 1);
  const long inits = counter("inits", second_gpu);
  co_await group[1].close();
  co_await check_transfer(group[2], group[0]);
  co_await check_transfer(group[0], group[2]);
  co_await check_transfer(group[2], group[2]);
  EXPECT(counter("inits", second_gpu) == inits);
  EXPECT_IN("for the world, the pair and itself", counter("communicators", third_gpu) == 3);
}

STAND_IN_SCENARIO(transfers_go_on_while_the_whole_group_initialises) {
  for (int delay = 0; delay < 12; ++delay) {
    const two_ranks group = co_await split_both(co_await warm_pair());
    std::vector<step> steps;
    steps.push_back([](two_ranks ranks) -> step {
      for (std::size_t i = 0; i < 6; ++i) co_await check_transfer(ranks[i % 2], ranks[1 - i % 2]);
    }(group));
    steps.push_back([](two_ranks ranks, int after) -> step {
      co_await pause(after * after * 50us);
      co_await check_sum(ranks);
    }(group, delay));
    co_await together(std::move(steps));
  }
}

STAND_IN_SCENARIO(a_first_operation_that_nobody_joins_leaves_nothing_running) {
  asio::io_context io;
  const two_ranks ranks = local_world(io.get_executor(), 2, gpu_config(first_gpu.index()));
  two_ranks group(2);
  for (std::size_t r = 0; r < 2; ++r)
    ranks[r].split(0, 0,
                   [&group, r](const error&, communicator made) { group[r] = std::move(made); });
  io.run();
  const auto run = [&io] {
    io.restart();
    io.run_for(30s);
    EXPECT_IN("with no operation left", io.stopped());
  };

  const tensor data = filled(1, first_gpu);
  std::vector<error> errors;
  const auto note = [&errors](const error& e) { errors.push_back(e); };
  for (int attempt = 0; attempt < 3; ++attempt) {
    group[0].lane(1).all_reduce(data, data, {.timeout = 5ms}, note);
    group[0].send(data, 1, {.tag = 1, .timeout = 5ms}, note);
    run();
  }
  EXPECT(errors.size() == 6);
  for (const error& e : errors) EXPECT_ERROR(e, errc::timed_out, "waiting for rank 1");

  const auto rethrow = [](const std::exception_ptr& thrown) {
    if (thrown) std::rethrow_exception(thrown);
  };
  asio::co_spawn(io, check_transfer(group[0], group[1]), rethrow);
  run();
  asio::co_spawn(io, check_sum(group), rethrow);
  run();
  co_return;
}

STAND_IN_SCENARIO(a_failed_initialisation_breaks_only_its_group) {
  const two_ranks ranks = co_await warm_pair();
  const two_ranks group = co_await split_both(ranks);
  set_knob("fail_init", second_gpu, 2);
  const both sum = start_sum(group);
  co_await sum.fail("ncclCommInitRankConfig");
  set_knob("fail_init", second_gpu, 0);
  const error cause = co_await group[0].failed();
  EXPECT_ERROR(cause, errc::backend_failure, "on rank 1");
  co_await check_sum(ranks);
}

STAND_IN_SCENARIO(a_destroy_takes_a_place_in_the_order) {
  const two_ranks ranks = co_await warm_pair();
  const two_ranks group = co_await split_both(ranks);
  co_await check_sum(group);
  const long destroys = counter("destroys", second_gpu);
  co_await group[1].close();
  co_await check_sum(ranks);
  co_await pause(30ms);
  EXPECT_IN("while a rank still has the group", counter("destroys", second_gpu) == destroys);

  const both before = co_await start_held_sum(ranks);
  set_knob("hold_destroys", second_gpu, 1);
  co_await group[0].close();
  co_await pause(30ms);
  EXPECT_IN("beside a kernel", counter("destroys", second_gpu) == destroys);
  set_knob("hold_kernels", second_gpu, 0);
  co_await before.succeed();
  co_await until_counter("destroys", second_gpu, destroys + 1);

  // Rank 0's own destroy returns, but in one process the last rank's would be freeing its memory.
  const long launches = counter("launches", first_gpu);
  const both after = start_sum(ranks);
  co_await pause(30ms);
  EXPECT_IN("beside a destroy", counter("launches", first_gpu) == launches);
  set_knob("hold_destroys", second_gpu, 0);
  co_await after.succeed();
  EXPECT(counter("communicators", first_gpu) == 1 && counter("communicators", second_gpu) == 1);
}

STAND_IN_SCENARIO(the_last_close_waits_for_a_destroy_that_has_begun) {
  const two_ranks ranks = co_await warm_pair();
  const two_ranks group = co_await split_both(ranks);
  co_await check_transfer(group[0], group[1]);
  const long destroys = counter("destroys", second_gpu);
  set_knob("hold_destroys", second_gpu, 1);
  const pending<error> keeps_running = ranks[0].failed(eager);
  const pending<error> so_does_this = ranks[1].failed(eager);
  for (const communicator& rank : group) co_await rank.close();
  co_await until_counter("destroys", second_gpu, destroys + 1);
  const pending<> first = ranks[0].close(eager);
  const pending<> second = ranks[1].close(eager);
  co_await pause(20ms);
  EXPECT(!first.ready() && !second.ready());
  set_knob("hold_destroys", second_gpu, 0);
  co_await first.wait();
  co_await second.wait();
  co_await until_counter("communicators", second_gpu, 0);
}

STAND_IN_SCENARIO(a_failed_communicator_is_freed_once_the_gpu_is_idle) {
  const two_ranks ranks = co_await warm_pair();
  if (!can_revoke()) co_return;
  const two_ranks others = co_await warm_pair();
  const long revokes = counter("revokes", second_gpu);
  const long aborts = counter("aborts", second_gpu);
  const both running = co_await start_held_sum(ranks);
  const both behind = start_sum(others);
  const test_stream unused(second_gpu);
  co_await behind.parts[1].enqueued(unused);
  ranks[0].abort();
  co_await running.fail("aborted by rank 0");
  co_await pause(50ms);
  EXPECT(counter("revokes", second_gpu) == revokes + 1);
  EXPECT_IN("beside a kernel", counter("aborts", second_gpu) == aborts);
  set_knob("hold_kernels", second_gpu, 0);
  co_await behind.succeed();
  co_await until_counter("communicators", second_gpu, 1);
}

STAND_IN_SCENARIO(a_kernel_that_a_revoke_has_missed_is_aborted) {
  const two_ranks ranks = co_await warm_pair();
  const both sum = co_await start_held_sum(ranks);
  set_knob("futile_revokes", second_gpu, 1);
  ranks[0].abort();
  co_await sum.fail("aborted by rank 0");
  set_knob("futile_revokes", second_gpu, 0);
  set_knob("hold_kernels", second_gpu, 0);
}

/// Nothing wakes the thread once it has let an aborted communicator go, since that one has already
/// freed everything. The task's deleter runs on the thread, and outlasts the thread's spinning.
STAND_IN_SCENARIO(a_launch_thread_that_was_held_up_still_ends) {
  static const backends::preparation plain;
  backend::operation unmatched_send;  // It stays in the queue, waiting for this rank's receive.
  unmatched_send.kind = operation_kind::send;
  unmatched_send.peer = unmatched_send.rank;
  // A promise's `set_value_at_thread_exit` would do, but it drops its reference inside libstdc++,
  // where ThreadSanitizer cannot see it.
  auto token = std::make_shared<int>();
  const std::weak_ptr<int> thread_lives = token;
  auto delete_slowly = [token = std::move(token)](const nccl::task* finished) mutable {
    delete finished;
    thread_local const auto held_until_exit = std::move(token);
    std::this_thread::sleep_for(5ms);
  };

  auto thread = nccl::launch_thread::share(third_gpu.index());
  const auto comm = thread->add_communicator({}, nullptr, 0, 1);
  thread->submit({new nccl::task(unmatched_send, plain, comm, polling_kind::thread),
                  std::move(delete_slowly)});
  thread.reset();
  co_await pause(20ms);
  comm->fail(error(errc::aborted, "by the test"));
  co_await until("while the launch thread lives", [&] { return thread_lives.expired(); });
}

/// The send fits in a buffer, so its kernel ends while the receiver's has yet to begin.
STAND_IN_SCENARIO(a_timeout_after_the_kernel_fails_only_that_operation) {
  const two_ranks ranks = co_await warm_pair();
  co_await check_transfer(ranks[0], ranks[1]);
  const tensor sent = filled(7, first_gpu);
  const tensor taken = filled(0, second_gpu);
  set_knob("buffered_sends", first_gpu, 1);
  set_knob("hold_kernels", second_gpu, 1);
  const pending<> receiving = ranks[1].recv(taken, 0, eager);
  const error e = co_await outcome_of(ranks[0].send(sent, 1, {.timeout = 500ms}));
  EXPECT_ERROR(e, errc::timed_out, "waiting for rank 1; its kernel has ended here");
  set_knob("hold_kernels", second_gpu, 0);
  co_await receiving.wait();
  EXPECT(value_of(taken) == 7);
  set_knob("buffered_sends", first_gpu, 0);
  co_await check_sum(ranks);
  co_await check_transfer(ranks[0], ranks[1]);
}

STAND_IN_SCENARIO(a_batch_is_one_launch) {
  const two_ranks ranks = co_await warm_pair();
  const std::array ours{filled(1, first_gpu), filled(2, first_gpu), filled(0, first_gpu)};
  const std::array theirs{filled(0, second_gpu), filled(0, second_gpu), filled(3, second_gpu)};
  const long launches = counter("launches", second_gpu);
  const pending<> other =
      send_recv(ranks[1], batch().send(theirs[2], 0).recv(theirs[0], 0).recv(theirs[1], 0), eager);
  co_await send_recv(ranks[0], batch().send(ours[0], 1).send(ours[1], 1).recv(ours[2], 1));
  co_await other.wait();
  EXPECT(value_of(theirs[0]) == 1 && value_of(theirs[1]) == 2 && value_of(ours[2]) == 3);
  EXPECT(counter("launches", second_gpu) == launches + 1);
}

STAND_IN_SCENARIO(freed_device_memory_is_kept_until_it_is_released) {
  const test_stream stream(first_gpu);
  const auto use_a_tensor = [&stream] {
    static_cast<void>(tensor(dtype::uint8, shape(1 << 24), first_gpu, stream));
    using_gpu(first_gpu)->api.synchronize(stream);
  };
  use_a_tensor();
  const long mappings = counter("mappings", first_gpu);
  for (int i = 0; i < 5; ++i) use_a_tensor();
  EXPECT(counter("mappings", first_gpu) == mappings);
  const using_gpu may_block(first_gpu);
  release_cached_memory(first_gpu);
  EXPECT(counter("cached_bytes", first_gpu) < 1 << 24);
  co_return;
}

}  // namespace
}  // namespace convene::test
