// What NCCL and CUDA do only now and then, provoked in the stand-in. Each scenario makes worlds of
// its own in this process, and plays all their ranks.

#include <thread>

#include <asio/cancel_after.hpp>
#include <asio/io_context.hpp>
#include <asio/use_future.hpp>

#include <convene/allocating.hpp>
#include <convene/channel.hpp>
#include <convene/connect.hpp>
#include <convene/group_registry.hpp>

#include "nccl/two_ranks.hpp"

namespace convene::test {
namespace {

STAND_IN_SCENARIO(a_slow_launch_is_waited_for) {
  const two_ranks ranks = co_await warm_pair();
  set_knob("launch_delay_us", first_gpu, 20000);
  co_await check_sum(ranks);
  set_knob("launch_delay_us", first_gpu, 0);
}

/// After a remote error, rank 1 aborts at once but tells nobody for a second. Rank 0's kernel ends
/// long before that, as if all were well.
STAND_IN_SCENARIO(an_abort_gives_no_rank_a_success) {
  for (const long code : std::array{6L, 2L}) {
    const two_ranks ranks = co_await warm_pair();
    const both sum = co_await start_held_sum(ranks);
    set_knob("async_error", second_gpu, code);
    co_await sum.fail(fmt::format("(NCCL error {})", code));
    const error e = co_await outcome_of(sum.parts[1].wait());
    EXPECT_ERROR(e, errc::backend_failure, "on rank 1, the backend \"nccl\" failed");
    set_knob("async_error", second_gpu, 0);
    set_knob("hold_kernels", second_gpu, 0);
  }
}

/// NCCL then aborts the communicator's running kernel by itself, and says so only later.
STAND_IN_SCENARIO(a_failed_launch_fails_what_is_running) {
  const two_ranks ranks = co_await warm_pair();
  const both running = co_await start_held_sum(ranks);
  set_knob("fail_launch", second_gpu, 12);
  const both next = start_sum(ranks);
  co_await running.fail("launching: unknown result code (NCCL error 12)");
  co_await next.fail("(NCCL error 12)");
  set_knob("fail_launch", second_gpu, 0);
  set_knob("hold_kernels", second_gpu, 0);
  co_await check_sum(co_await warm_pair());  // The launch thread still works.
}

/// Slow polls make the launch's poll and the periodic health check alternate. The error shows after
/// 50 ms, which is during the second of them.
STAND_IN_SCENARIO(a_failed_launch_is_not_taken_for_a_failed_kernel) {
  const two_ranks ranks = co_await warm_pair();
  const both running = co_await start_held_sum(ranks);
  set_knob("fail_launch", second_gpu, 12);
  set_knob("poll_delay_us", second_gpu, 35000);
  co_await pause(20ms);  // From here on, a health check is always due.
  const both next = start_sum(ranks);
  co_await next.fail("launching: ");
  co_await running.fail("launching: ");
  for (const char* knob : {"poll_delay_us", "fail_launch", "hold_kernels"})
    set_knob(knob, second_gpu, 0);
}

STAND_IN_SCENARIO(a_stuck_launch_can_be_aborted) {
  const two_ranks ranks = co_await warm_pair();
  const two_ranks others = co_await warm_pair();
  set_knob("hold_launches", second_gpu, 1);
  set_knob("hold_aborts", second_gpu, 1);
  const long launches = counter("launches", second_gpu);
  const long stops = counter("stops", second_gpu);
  const both sum = start_sum(ranks);
  co_await until_counter("launches", second_gpu, launches + 1);
  ranks[0].abort();
  co_await until_counter("stops", second_gpu, stops + 1);
  set_knob("hold_launches", second_gpu, 0);
  co_await check_sum(others);
  EXPECT_IN("while NCCL may still launch it", !sum.parts[1].ready());
  set_knob("hold_aborts", second_gpu, 0);
  co_await sum.fail("aborted by rank 0");
}

STAND_IN_SCENARIO(a_remote_error_gives_way_to_its_cause) {
  const two_ranks ranks = co_await warm_pair();
  const both sum = co_await start_held_sum(ranks);
  const long stops = counter("stops", second_gpu);
  set_knob("async_error", second_gpu, 6);
  co_await until_counter("stops", second_gpu, stops + 1);
  co_await pause(20ms);
  ranks[0].abort();
  co_await sum.fail("aborted by rank 0");
  set_knob("async_error", second_gpu, 0);
  set_knob("hold_kernels", second_gpu, 0);
}

STAND_IN_SCENARIO(an_abort_that_never_returns_holds_up_nothing) {
  const two_ranks ranks = co_await warm_pair();
  const two_ranks others = co_await warm_pair();
  const both sum = co_await start_held_sum(ranks);
  const both behind = start_sum(others);
  const long aborts = counter("aborts", second_gpu);
  set_knob("hold_revokes", second_gpu, 1);
  set_knob("hold_aborts", second_gpu, 1);
  ranks[0].abort();
  others[0].abort();
  co_await sum.fail("aborted by rank 0");
  co_await behind.fail("aborted by rank 0");
  set_knob("hold_kernels", second_gpu, 0);
  for (const communicator& rank : ranks) co_await rank.close();
  set_knob("hold_revokes", second_gpu, 0);
  co_await until_counter("aborts", second_gpu, aborts + 2);
  // The abort may hold the driver's lock, so the loop leaves the polling to the launch thread.
  const long queries = counter("queries_on_loop", second_gpu);
  co_await check_sum(co_await warm_pair());
  EXPECT(counter("queries_on_loop", second_gpu) == queries);
  set_knob("hold_aborts", second_gpu, 0);
}

STAND_IN_SCENARIO(an_abort_does_not_wait_for_a_stalled_launch_thread) {
  const two_ranks ranks = co_await warm_pair(polling_kind::thread);
  const both sum = co_await start_held_sum(ranks);
  const long stops = counter("stops", second_gpu);
  set_knob("context_lock", second_gpu, 1);
  co_await pause(20ms);
  ranks[1].abort();
  co_await until_counter("stops", second_gpu, stops + 1);
  set_knob("context_lock", second_gpu, 0);
  co_await sum.fail("aborted by rank 1");
  set_knob("hold_kernels", second_gpu, 0);
}

STAND_IN_SCENARIO(ranks_with_nothing_in_flight_abort_too) {
  // `failed()` gets the abort frame from the poller; a lone read and one that does not wait get it
  // outside the poller's time slices.
  for (const std::string_view way : std::array{"watch", "read", "poll"}) {
    const two_ranks ranks = co_await warm_pair();
    const channel unwritten(ranks[1], 0, 0, {1});
    const long stops = counter("stops", second_gpu);
    ranks[0].abort();
    if (way == "watch") co_await ranks[1].failed();
    if (way != "watch") {
      options opts;
      if (way == "poll") opts.timeout = 0s;
      const auto [e, nothing] = co_await unwritten.read(opts, asio::as_tuple);
      EXPECT_ERROR(e, errc::aborted, "aborted by rank 0");
    }
    co_await until_counter("stops", second_gpu, stops + 1);
  }
}

/// The first sum has run, but cannot succeed until its group's next launch has ended.
STAND_IN_SCENARIO(a_slow_launch_holds_back_only_its_own_group) {
  const two_ranks ranks = co_await warm_pair();
  const two_ranks others = co_await warm_pair();
  const both first = co_await start_held_sum(ranks);
  const both between = start_sum(others);
  const test_stream unused(second_gpu);
  co_await between.parts[1].enqueued(unused);
  const long launches = counter("launches", second_gpu);
  set_knob("hold_launches", second_gpu, 1);
  const both last = start_sum(ranks);
  co_await until_counter("launches", second_gpu, launches + 1);
  set_knob("hold_kernels", second_gpu, 0);
  co_await between.succeed();
  EXPECT(!first.parts[1].ready());
  set_knob("hold_launches", second_gpu, 0);
  co_await first.succeed();
  co_await last.succeed();
}

STAND_IN_SCENARIO(a_faulty_gpu_fails_its_operations) {
  const device faulty = device::cuda(7);  // Its error is sticky.
  const auto ranks = local_world(co_await asio::this_coro::executor, 1, gpu_config(faulty.index()));
  co_await ranks[0].barrier();
  const tensor data = filled(1, faulty);
  test_stream producer(faulty);
  producer.stall();
  const pending<> sum = ranks[0].all_reduce(data, data, {.stream = producer}, eager);
  co_await sum.enqueued(producer);
  set_knob("sticky_error", faulty, 700);
  producer.resume();
  const error e = co_await outcome_of(sum.wait());
  EXPECT_ERROR(e, errc::backend_failure, "a kernel failed on cuda:7: ");
  EXPECT_ERROR(e, errc::backend_failure, "(CUDA error 700)");
}

STAND_IN_SCENARIO(launches_are_capped_and_events_pooled) {
  const two_ranks ranks = co_await warm_pair();
  const long created = counter("events_created", first_gpu);
  for (int i = 0; i < 100; ++i) co_await check_sum(ranks);
  EXPECT(counter("events_created", first_gpu) - created < 20);

  std::vector<both> sums;
  sums.push_back(co_await start_held_sum(ranks));
  set_knob("most_queued", second_gpu, 0);
  for (std::uint64_t i = 0; i < 400; ++i)
    sums.push_back(start_sum({ranks[0].lane(i), ranks[1].lane(i)}));
  co_await until_counter("most_queued", second_gpu, 32);
  co_await pause(50ms);
  set_knob("hold_kernels", second_gpu, 0);
  for (const both& sum : sums) co_await sum.succeed();
  EXPECT(counter("most_queued", second_gpu) == 32);
  co_await check_sum(ranks);
  while (counter("events", second_gpu) > 300) co_await pause(1ms);
}

/// Once its pool of some 2,000 operations is empty, NCCL's launch no longer notices an abort.
STAND_IN_SCENARIO(a_long_list_is_launched_in_batches) {
  const two_ranks ranks = co_await warm_pair();
  set_knob("most_calls", first_gpu, 0);
  std::array<std::vector<tensor>, 2> lists;
  for (int i = 0; i < 300; ++i) {
    lists[0].push_back(filled(i, first_gpu, 3));
    lists[1].push_back(filled(1, second_gpu, 3));
  }
  const auto second = all_reduce_list(ranks[1], lists[1], eager);
  const std::vector<tensor> sums = co_await all_reduce_list(ranks[0], lists[0]);
  co_await second.wait();
  for (int i = 0; i < 300; ++i) EXPECT(value_of(sums.at(static_cast<std::size_t>(i))) == i + 1);
  EXPECT(counter("most_calls", first_gpu) == 64);
}

STAND_IN_SCENARIO(the_loop_polls_less_and_less_and_then_not_at_all) {
  const two_ranks ranks = co_await warm_pair();
  const long elsewhere = counter("queries_off_loop", second_gpu);
  const both sum = co_await start_held_sum(ranks);
  co_await pause(100ms);
  const auto start = std::chrono::steady_clock::now();
  const long before = counter("queries_on_loop", second_gpu);
  co_await pause(100ms);
  const long polls = counter("queries_on_loop", second_gpu) - before;
  EXPECT(polls > 0 && polls <= (std::chrono::steady_clock::now() - start) / 1ms + 1);
  set_knob("hold_kernels", second_gpu, 0);
  co_await sum.succeed();
  EXPECT(counter("queries_off_loop", second_gpu) == elsewhere);

  const pending<error> watch = ranks[1].failed(eager);
  const long calls = counter("calls_on_loop", second_gpu);
  co_await pause(30ms);
  EXPECT(counter("calls_on_loop", second_gpu) == calls);
}

STAND_IN_SCENARIO(a_stalled_driver_need_not_stall_the_loop) {
  const two_ranks ranks = co_await warm_pair(polling_kind::thread);
  both sum;
  const std::array produced{using_gpu(first_gpu)->record({}), using_gpu(second_gpu)->record({})};
  const long calls = counter("calls_on_loop", second_gpu);
  set_knob("context_lock", second_gpu, 1);
  for (std::size_t r = 0; r < 2; ++r)
    sum.parts[r] =
        ranks[r].all_reduce(sum.data[r], sum.data[r], {.after = produced[r].get()}, eager);
  const error e = co_await outcome_of(ranks[1].recv({}, 0, {.timeout = 50ms}));
  EXPECT(e == errc::timed_out && !sum.parts[1].ready());
  set_knob("context_lock", second_gpu, 0);
  co_await sum.outcomes();
  EXPECT(counter("calls_on_loop", second_gpu) == calls);
  co_await sum.succeed();
}

STAND_IN_SCENARIO(the_callers_device_and_captures_are_left_alone) {
  const two_ranks ranks = co_await warm_pair();
  both sum;
  const test_stream capturing(first_gpu);
  const auto on_another_thread = [](auto work) { std::jthread(work).join(); };
  std::promise<void> begun;
  std::promise<void> polled;
  cuda::status ended = -1;
  std::jthread capturer([&] {
    constexpr int global = 0;
    cuda_calls().begin_capture(capturing, global);
    begun.set_value();
    polled.get_future().wait();
    void* graph = nullptr;
    ended = cuda_calls().end_capture(capturing, &graph);
    if (graph != nullptr) cuda_calls().destroy_graph(graph);
  });
  begun.get_future().wait();
  int current = -1;
  on_another_thread([&] {
    cuda::runtime::load("").set_device(3);
    for (std::size_t r = 0; r < 2; ++r)
      sum.parts[r] = ranks[r].all_reduce(sum.data[r], sum.data[r], eager);
    cuda_calls().current_device(&current);
  });
  co_await sum.outcomes();
  polled.set_value();
  capturer.join();
  EXPECT(ended == cuda::success && current == 3);
  co_await sum.succeed();
}

STAND_IN_SCENARIO(initialisation_can_fail_time_out_or_be_cancelled) {
  const auto executor = co_await asio::this_coro::executor;
  const config settings = gpu_config(first_gpu.index());
  set_knob("fail_init", first_gpu, 2);
  const auto [failed, none] = co_await connect(executor, settings, asio::as_tuple);
  EXPECT_ERROR(failed, errc::backend_failure, "connect: setting up the GPUs: on rank 0");
  EXPECT_ERROR(failed, errc::backend_failure, "ncclCommInitRankConfig");
  set_knob("fail_init", first_gpu, 0);

  set_knob("hold_init", first_gpu, 1);
  const auto [late, nobody] =
      co_await connect(executor, settings, {.timeout = 100ms}, asio::as_tuple);
  EXPECT_ERROR(late, errc::timed_out, "waiting for NCCL to initialise");
  const auto [cancelled, nothing] =
      co_await connect(executor, settings, asio::cancel_after(100ms, asio::as_tuple));
  EXPECT_ERROR(cancelled, errc::cancelled, "cancelled by rank 0");
  co_await until_counter("communicators", first_gpu, 0);
  set_knob("hold_init", first_gpu, 0);
  EXPECT(!none && !nobody && !nothing);
  co_await check_sum(co_await warm_pair());
}

STAND_IN_SCENARIO(a_process_has_one_copy_of_each_library) {
  co_await warm_pair();  // The suite's own world may still be loading NCCL.
  config settings = gpu_config(first_gpu.index());
  settings.nccl_library = "libm.so.6";
  const auto [e, none] = co_await connect(world.get_executor(), settings, asio::as_tuple);
  EXPECT_ERROR(e, errc::invalid_argument,
               "cannot load NCCL from libm.so.6: this process already uses");
  EXPECT(!none);
}

STAND_IN_SCENARIO(a_group_with_gpus_is_registered_for_both_kinds) {
  const two_ranks ranks = co_await warm_pair();
  EXPECT(ranks[1].lane(0).cuda_device() == second_gpu.index());
  const group_registry groups;
  groups.add(ranks[0]);
  EXPECT(groups.between(0, 1).receiver == 1);
  EXPECT(groups.between(0, 1, first_gpu).receiver == 1);
}

STAND_IN_SCENARIO(host_operations_do_not_wait_for_nccl) {
  const long ids = counter("ids", first_gpu) + counter("ids", second_gpu);
  set_knob("hold_init", second_gpu, 1);
  const two_ranks ranks =
      local_world(co_await asio::this_coro::executor, 2, gpu_config(first_gpu.index()));
  const both early = start_sum(ranks, {.timeout = 500ms});
  const both untimed = start_sum(ranks);
  const pending<> barrier = ranks[0].barrier(eager);
  const pending<> other = ranks[1].barrier(eager);
  std::vector<step> on_host;
  for (const communicator& rank : ranks) on_host.push_back(expect_usable(rank));
  co_await together(std::move(on_host));
  co_await early.fail("waiting for NCCL to initialise");
  EXPECT(!barrier.ready());
  set_knob("hold_init", second_gpu, 0);
  co_await untimed.succeed();
  co_await barrier.wait();
  EXPECT(counter("ids", first_gpu) + counter("ids", second_gpu) == ids + 1);
}

/// The buffers are freed at once, so the stand-in reports a kernel that still has them.
STAND_IN_SCENARIO(dropping_a_launched_operation_waits_for_the_gpu) {
  const two_ranks ranks = co_await warm_pair();
  both sum = co_await start_held_sum(ranks);
  sum.parts[1] = {};
  sum.data[1] = {};
  const error e = co_await outcome_of(sum.parts[0].wait());
  EXPECT_ERROR(e, errc::cancelled, "cancelled by rank 1");
  const error broken = co_await ranks[0].failed();
  EXPECT_ERROR(broken, errc::aborted, "cancelled by rank 1");
  set_knob("hold_kernels", second_gpu, 0);
}

STAND_IN_SCENARIO(unwinding_past_a_launched_operation_on_its_own_stream_harms_nobody) {
  const two_ranks ranks = co_await warm_pair();
  const test_stream stream(second_gpu);
  const tensor theirs = filled(3, first_gpu);
  const pending<> other = ranks[0].all_reduce(theirs, theirs, eager);
  set_knob("hold_kernels", second_gpu, 1);
  try {
    const tensor data(dtype::int32, theirs.shape(), second_gpu, stream);
    const pending<> sum = ranks[1].all_reduce(data, data, {.stream = stream}, eager);
    co_await sum.enqueued(stream);
    throw std::domain_error("the request has failed");
  } catch (const std::domain_error&) {
    set_knob("hold_kernels", second_gpu, 0);  // Only now can the kernel end.
  }
  co_await other.wait();
  EXPECT(value_of(theirs) == 3);
  co_await check_sum(ranks);
}

/// The stall outlasts the 3 s after which a kernel that is in the way would be aborted.
STAND_IN_SCENARIO(a_dropped_operation_spares_a_group_that_waits_for_its_producer) {
  const two_ranks ranks = co_await warm_pair();
  const two_ranks others = co_await warm_pair();
  both ahead;
  test_stream producer(second_gpu);
  const test_stream unused(second_gpu);
  both behind;
  producer.stall(3500ms);
  ahead.parts[0] = others[0].all_reduce(ahead.data[0], ahead.data[0], eager);
  const cuda::pooled_event produced = using_gpu(second_gpu)->record(producer);
  ahead.parts[1] =
      others[1].all_reduce(ahead.data[1], ahead.data[1], {.after = produced.get()}, eager);
  co_await ahead.parts[1].enqueued(unused);
  for (std::size_t r = 0; r < 2; ++r)
    behind.parts[r] = ranks[r].all_reduce(behind.data[r], behind.data[r], eager);
  co_await behind.parts[1].enqueued(unused);
  behind.parts[1] = {};
  co_await ahead.succeed();
}

/// The kernel ahead will not end while this thread is blocked.
STAND_IN_SCENARIO(a_dropped_operation_is_not_stuck_behind_another_group) {
  const two_ranks ranks = co_await warm_pair();
  const two_ranks others = co_await warm_pair();
  const both ahead = co_await start_held_sum(others);
  both behind = start_sum(ranks);
  const test_stream unused(second_gpu);
  co_await behind.parts[1].enqueued(unused);
  behind.parts[1] = {};
  co_await ahead.fail("held up a dropped operation of another group");
  set_knob("hold_kernels", second_gpu, 0);
}

STAND_IN_SCENARIO(destroying_the_context_waits_for_the_gpu) {
  {
    both sum;
    asio::io_context io;
    two_ranks ranks = local_world(io.get_executor(), 2, gpu_config(first_gpu.index()));
    const long kernels = counter("kernels", second_gpu);
    set_knob("hold_kernels", second_gpu, 1);
    for (std::size_t r = 0; r < 2; ++r)
      ranks[r].all_reduce(sum.data[r], sum.data[r], [](const error&) { EXPECT(false); });
    while (counter("kernels", second_gpu) == kernels) io.run_for(1ms);
  }
  set_knob("hold_kernels", second_gpu, 0);
  for (const char* left : std::array{"communicators", "streams", "allocations"})
    co_await until_counter(left, second_gpu, 0);
}

STAND_IN_SCENARIO(worlds_on_different_threads_share_one_order) {
  const auto play = [] {
    asio::io_context io;
    const two_ranks ranks = local_world(io.get_executor(), 2, gpu_config(first_gpu.index()));
    auto done = asio::co_spawn(
        io,
        [&]() -> step {
          for (int i = 0; i < 100; ++i) co_await check_sum(ranks);
        },
        asio::use_future);
    io.run();
    done.get();
  };
  std::array players{std::async(std::launch::async, play), std::async(std::launch::async, play),
                     std::async(std::launch::async, play)};
  for (auto& player : players) player.get();
  co_return;
}

}  // namespace
}  // namespace convene::test
