// Queues and turns. These run on real GPUs too. A failed turn's kernels may still be running, so
// each stream, whose destructor waits for them, is declared after its tensors.

#include <unistd.h>

#include <csignal>
#include <future>

#include <asio/cancel_after.hpp>
#include <asio/use_future.hpp>

#include "nccl/queues.hpp"
#include "support/process.hpp"

namespace convene::test {
namespace {

constexpr std::size_t per_rank = 100;

int sum_of_ranks(const communicator& world) { return world.size() * (world.size() + 1) / 2; }
bool is_last(const communicator& world) { return world.rank() == world.size() - 1; }

/// Expects `per_rank` elements for each rank, whose values are `value(rank)`.
template <class Value>
void expect_pieces(const tensor& data, Value value) {
  std::vector<int> values(data.size());
  download(values, data);
  for (std::size_t i = 0; i < values.size(); ++i)
    EXPECT(values[i] == value(static_cast<int>(i / per_rank)));
}

asio::awaitable<bool> shares_a_process(communicator world) {
  const std::vector<int> processes = co_await collect(world, getpid());
  co_return world.size() > 1 && processes[0] == processes[1];
}

/// Waits for a thread without holding up the other ranks that share this loop.
step until_done(std::future<void>& work) {
  while (work.wait_for(0s) != std::future_status::ready) co_await pause(1ms);
  work.get();
}

GPU_SCENARIO(every_call_of_a_turn) {
  const device gpu = gpu_of(world);
  const device_queue queue = co_await open_test_queue(world);
  EXPECT(queue.rank() == world.rank() && queue.size() == world.size());
  const test_stream stream(gpu);
  const std::size_t whole = per_rank * static_cast<std::size_t>(world.size());
  const int last = world.size() - 1;
  const tensor own = filled(world.rank() + 1, gpu, per_rank);
  const tensor many = filled(world.rank() + 1, gpu, whole);
  const tensor shared = filled(world.rank(), gpu, per_rank);
  const auto output = [gpu](std::size_t size) { return filled(-1, gpu, size); };
  const tensor sum = output(per_rank);
  const tensor most = output(per_rank);
  const tensor scattered = output(per_rank);
  const tensor shifted = output(per_rank);
  const tensor passed = output(per_rank);
  const tensor gathered = output(whole);
  const tensor exchanged = output(whole);

  turn held = co_await queue.take_turn({.stream = stream});
  EXPECT(held && held.stream() == stream);
  held.all_reduce(own, sum);
  held.all_reduce(sum, sum, reduce_op::min);
  held.all_reduce({}, {});
  held.reduce(own, is_last(world) ? tensor_view(most) : tensor_view(), last, reduce_op::max);
  held.reduce_scatter(many, scattered);
  held.broadcast(shared, last);
  held.all_gather(own, gathered);
  held.all_to_all(many, exchanged);
  held.send_recv(batch().send(own, next_rank(world)).recv(shifted, previous_rank(world)));
  if (world.rank() > 0) held.recv(passed, world.rank() - 1);
  if (world.rank() < last) held.send(own, world.rank() + 1);
  co_await held.finish();

  EXPECT(value_of(sum) == sum_of_ranks(world) && value_of(scattered) == sum_of_ranks(world));
  EXPECT(value_of(most) == (is_last(world) ? world.size() : -1));
  EXPECT(value_of(shared) == last);
  expect_pieces(gathered, [](int rank) { return rank + 1; });
  expect_pieces(exchanged, [](int rank) { return rank + 1; });
  EXPECT(value_of(shifted) == previous_rank(world) + 1);
  EXPECT(value_of(passed) == (world.rank() > 0 ? world.rank() : -1));
  co_await queue.close();
  const error closed = co_await outcome_of_taking(queue);
  EXPECT_ERROR(closed, errc::closed, "take_turn");
}

GPU_SCENARIO(a_turn_reduces_complex_numbers_and_booleans) {
  const device gpu = gpu_of(world);
  const device_queue queue = co_await open_test_queue(world);
  std::vector<std::complex<float>> numbers(3, {1, -2});
  std::array flags{true, is_last(world), false};
  const tensor sums = upload(numbers, gpu);
  const tensor any = upload(flags, gpu);
  const test_stream stream(gpu);
  turn held = co_await queue.take_turn({.stream = stream});
  held.all_reduce(sums, sums);
  held.all_reduce(any, any);
  co_await held.finish();
  download(numbers, sums);
  download(flags, any);
  EXPECT(numbers.back() == std::complex<float>(1, -2) * static_cast<float>(world.size()));
  EXPECT(flags == (std::array{true, true, false}));
}

GPU_SCENARIO(a_turn_runs_in_the_order_of_its_stream) {
  const device gpu = gpu_of(world);
  const device_queue queue = co_await open_test_queue(world);
  const tensor produced = filled(world.rank() + 1, gpu);
  const tensor data = filled(0, gpu);
  const tensor consumed = filled(0, gpu);
  test_stream stream(gpu);
  turn held = co_await queue.take_turn({.stream = stream});
  if (is_last(world)) stream.stall();
  stream.copy(data, produced);
  held.all_reduce(data, data);
  stream.copy(consumed, data);
  const pending<> done = held.finish(eager);
  co_await pause(20ms);
  EXPECT_IN("while a rank's stream is stalled", !done.ready());
  co_await world.barrier();
  stream.resume();
  co_await done.wait();
  EXPECT(value_of(consumed) == sum_of_ranks(world));
}

GPU_SCENARIO(the_host_can_be_one_turn_ahead) {
  const device gpu = gpu_of(world);
  const device_queue queue = co_await open_test_queue(world);
  const tensor data = filled(1, gpu);
  test_stream stream(gpu);
  stream.stall();
  std::vector<pending<>> steps;
  pending<turn> next = queue.take_turn({.stream = stream}, eager);
  for (int i = 0; i < 6; ++i) {
    if (i == 2) {
      co_await pause(20ms);
      EXPECT_IN("with two turns on the GPU", !next.ready());
      stream.resume();
    }
    turn held = co_await std::move(next).wait();
    next = queue.take_turn({.stream = stream}, eager);
    held.all_reduce(data, data);
    steps.push_back(held.finish(eager));
  }
  co_await wait_all(steps);
  const int square = world.size() * world.size();
  EXPECT(value_of(data) == square * square * square);
  turn last = co_await std::move(next).wait();
  co_await last.finish();
}

GPU_SCENARIO(turns_are_granted_in_the_order_asked) {
  const device_queue queue = co_await open_test_queue(world);
  for (int round = 0; round < 100; ++round) {
    std::vector<pending<turn>> asked(3);
    for (int i = 0; pending<turn> & each : asked) {
      each = queue.take_turn({.timeout = 20s}, eager);
      if ((round >> (2 * i++ + world.rank() % 2) & 1) != 0) co_await pause(20us);
    }
    for (pending<turn>& each : asked) {
      turn held = co_await std::move(each).wait();
      co_await held.finish();
    }
  }
}

GPU_SCENARIO(a_host_barrier_in_a_turn_does_not_wait_for_a_setup_behind_it) {
  const device_queue queue = co_await open_test_queue(world);
  const communicator group = co_await world.split(0, 0);
  const tensor data = filled(1, gpu_of(world));
  turn held = co_await queue.take_turn({.timeout = 20s});
  const pending<> sum = group.all_reduce(data, data, eager);
  co_await pause(20ms);
  co_await group.barrier();
  co_await held.finish();
  co_await sum.wait();
}

GPU_SCENARIO(turns_and_other_operations_share_one_order) {
  const device gpu = gpu_of(world);
  std::vector<step> users;
  for (int user = 0; user < 4; ++user) {
    device_queue queue;
    if (user < 2) queue = co_await open_test_queue(world);
    users.push_back([](communicator lane, device_queue own, device where, int seed) -> step {
      for (int round = 0; round < 10; ++round) {
        co_await pause((lane.rank() * 7 + seed * 3 + round * 5) % 4 * 200us);
        if (own) co_await expect_queue_usable(own, where);
        if (!own) co_await expect_gpus_usable(lane);
      }
    }(world.lane(static_cast<std::uint64_t>(user)), queue, gpu, user));
  }
  co_await together(std::move(users));
}

GPU_SCENARIO(a_turn_can_be_used_on_another_thread) {
  const device gpu = gpu_of(world);
  const device_queue queue = co_await open_test_queue(world);
  const tensor data = filled(world.rank() + 1, gpu);
  const test_stream stream(gpu);
  turn held = co_await queue.take_turn({.stream = stream});
  std::future<void> worker = std::async(std::launch::async, [&] {
    held.all_reduce(data, data);
    held.finish(asio::use_future).get();
  });
  co_await until_done(worker);
  EXPECT(value_of(data) == sum_of_ranks(world));
}

GPU_SCENARIO(a_dropped_turn_is_finished) {
  const device gpu = gpu_of(world);
  const device_queue queue = co_await open_test_queue(world);
  const tensor data = filled(1, gpu);
  const test_stream stream(gpu);
  for (int round = 0; round < 4; ++round) {
    turn held = co_await queue.take_turn({.stream = stream});
    if (round % 2 == 0) held.all_reduce(data, data);
    if (round >= 2 && !is_last(world)) co_await held.finish();
  }
  co_await expect_queue_usable(queue, gpu);
  EXPECT(value_of(data) == world.size() * world.size());
}

GPU_SCENARIO(a_turn_whose_pending_is_dropped_gives_the_gpu_back) {
  const device_queue queue = co_await open_test_queue(world);
  for (const auto delay : {0ms, 20ms}) {
    turn held = co_await queue.take_turn();
    pending<turn> unwanted = queue.take_turn(eager);
    co_await pause(delay);
    unwanted = {};
    co_await held.finish();
    co_await expect_queue_usable(queue, gpu_of(world));
  }
}

HOST_SCENARIO(a_queue_needs_a_gpu) {
  if (world.cuda_device()) co_return;
  auto [e, none] = co_await open_queue(world, asio::as_tuple);
  EXPECT_ERROR(e, errc::unsupported, "a queue needs a GPU");
  co_await expect_usable(world);
}

GPU_SCENARIO(a_bad_call_launches_nothing) {
  const device gpu = gpu_of(world);
  const device_queue queue = co_await open_queue(world, {.max_bytes = test_max_bytes});
  const tensor data = filled(1, gpu);
  const tensor other = filled(1, gpu, 7);
  const tensor large = filled(1, gpu, test_max_bytes / sizeof(int) + 1);
  const test_stream stream(gpu);
  std::vector<int> host(1000);
  turn held = co_await queue.take_turn({.stream = stream});
  const auto refuses = [](errc code, std::string_view text, const auto& call) {
    const error e = refusal_of(call);
    EXPECT_ERROR(e, code, text);
  };
  constexpr errc invalid = errc::invalid_argument;
  refuses(invalid, "all_reduce: ", [&] { held.all_reduce(data, other); });
  refuses(invalid, "the input is on host", [&] { held.all_reduce(host, host); });
  refuses(invalid, "root", [&] { held.broadcast(data, world.size()); });
  refuses(errc::limit_exceeded, "max_bytes is 32768", [&] { held.all_reduce(large, large); });
  refuses(errc::unsupported, "int32 cannot be reduced with bit_xor on a GPU",
          [&] { held.all_reduce(data, data, reduce_op::bit_xor); });
  const tensor_view no_shorts(nullptr, dtype::int16, shape(0), gpu);
  refuses(errc::unsupported, "int16", [&] { held.all_reduce({}, no_shorts); });
  refuses(invalid, "only a batch", [&] { held.send(data, world.rank()); });
  refuses(invalid, "do not match", [&] { held.send_recv(batch().send(data, world.rank())); });
  refuses(invalid, "not being captured", [&] { static_cast<void>(held.record([] {})); });
  refuses(invalid, "not one of this queue's", [&] { held.launch(nullptr, recording()); });
  refuses(invalid, "the turn is empty", [&] { turn().all_reduce(data, data); });
  refuses(invalid, "the queue is empty", [] { static_cast<void>(device_queue().take_turn()); });
  if (world.size() > 1)
    refuses(invalid, "not among the queue's peers", [&] { held.send(data, next_rank(world)); });
  held.all_reduce(data, data);
  for (std::size_t calls = 1; calls < turn::max_calls; ++calls) held.all_reduce({}, {});
  refuses(errc::limit_exceeded, "at most 4096 calls", [&] { held.all_reduce(data, data); });
  co_await held.finish();
  EXPECT(value_of(data) == world.size());
  refuses(invalid, "has been finished", [&] { held.all_reduce(data, data); });
}

GPU_SCENARIO(a_queue_that_cannot_open_leaves_its_group_usable) {
  const std::array nobody{world.size()};
  const std::span<const int> peers(nobody.data(), is_last(world) ? 1 : 0);
  auto [bad_peer, none] = co_await open_queue(world, {.peers = peers}, asio::as_tuple);
  EXPECT_ERROR(bad_peer, errc::invalid_argument, "peer");
  if (world.size() > 1) {
    const std::size_t bytes = is_last(world) ? 8 : 16;
    auto [differs, neither] = co_await open_queue(world, {.max_bytes = bytes}, asio::as_tuple);
    EXPECT_ERROR(differs, errc::mismatch, "max_bytes of 8");
  }
  co_await expect_gpus_usable(world);
}

GPU_SCENARIO(a_queue_that_is_aborted_at_once_has_opened_on_all) {
  const device_queue queue = co_await open_queue(world, {.max_bytes = 0});
  queue.abort();
  co_await expect_gpus_usable(world);
}

GPU_SCENARIO(one_end_of_a_pair_can_name_the_other) {
  if (world.size() == 1) co_return;
  const std::array first{0};
  const std::span<const int> peers(first.data(), is_last(world) ? 1 : 0);
  const device_queue queue = co_await open_queue(world, {.max_bytes = 0, .peers = peers});
  const tensor data = filled(world.rank(), gpu_of(world), 1 << 18);
  const test_stream stream(gpu_of(world));
  turn held = co_await queue.take_turn({.stream = stream});
  if (world.rank() == 0) held.send(data, world.size() - 1);
  if (is_last(world)) held.recv(data, 0);
  co_await held.finish();
  EXPECT(value_of(data) == (is_last(world) ? 0 : world.rank()));
}

/// After a turn has failed, the queue is broken and the GPU is free.
step expect_broken(communicator world, device_queue queue) {
  const error later = co_await outcome_of_taking(queue);
  EXPECT_IN(later.message(), later && later != errc::timed_out);
  co_await expect_gpus_usable(world);
}

/// The kernels agree in size, so they all end, and only the comparison can tell.
GPU_SCENARIO(a_mismatch_names_the_first_call_that_differs) {
  if (world.size() == 1) co_return;
  const device_queue queue = co_await open_test_queue(world);
  const tensor data = filled(1, gpu_of(world));
  const test_stream stream(gpu_of(world));
  turn held = co_await queue.take_turn({.stream = stream});
  for (int call = 1; call <= 5; ++call)
    held.all_reduce(data, data, is_last(world) && call >= 3 ? reduce_op::max : reduce_op::sum);
  const error e = co_await outcome_of(held.finish());
  EXPECT_ERROR(e, errc::mismatch, "call 3 of rank 0 is all_reduce(sum");
  EXPECT_ERROR(e, errc::mismatch,
               fmt::format("call 3 of rank {} is all_reduce(max", world.size() - 1));
  co_await expect_broken(world, queue);
}

/// One rank's kernel waits for ever, so the mismatch has to be found without waiting for the GPU.
GPU_SCENARIO(a_missing_call_is_a_mismatch_and_fails_the_next_turn_too) {
  if (world.size() == 1) co_return;
  const device_queue queue = co_await open_test_queue(world);
  const tensor data = filled(1, gpu_of(world));
  const test_stream stream(gpu_of(world));
  turn held = co_await queue.take_turn({.stream = stream});
  pending<turn> next = queue.take_turn({.stream = stream}, eager);
  if (is_last(world)) held.recv(data, 0);
  const pending<> first = held.finish(eager);
  auto [second, following] = co_await std::move(next).wait(asio::as_tuple);
  if (!second) second = co_await outcome_of(following.finish());
  const error e = co_await outcome_of(first.wait());
  EXPECT_ERROR(e, errc::mismatch, "from rank 0, but rank 0 has no send for it");
  EXPECT_ERROR(second, errc::mismatch, "rank 0 has no send for it");
  co_await expect_broken(world, queue);
}

GPU_SCENARIO(keys_are_compared_before_anything_is_launched) {
  if (world.size() == 1) co_return;
  const device_queue queue = co_await open_test_queue(world);
  const error e = co_await outcome_of_taking(queue, {.key = is_last(world) ? 8U : 16U});
  EXPECT_ERROR(e, errc::mismatch, "take_turn with key 8");
  co_await expect_gpus_usable(world);
}

GPU_SCENARIO(a_turn_that_is_not_agreed_can_be_given_up) {
  if (world.size() == 1) co_return;
  const device_queue queue = co_await open_test_queue(world);
  if (is_last(world)) co_await report_to(world, world.size() - 1);
  if (world.rank() == 0) {
    auto [e, none] = co_await queue.take_turn(asio::cancel_after(5ms, asio::as_tuple));
    EXPECT_ERROR(e, errc::cancelled, "rank 0");
  } else {
    const error e = co_await outcome_of_taking(queue);
    EXPECT_ERROR(e, errc::cancelled, "rank 0");
  }
  if (!is_last(world)) co_await report_to(world, world.size() - 1);

  if (is_last(world)) co_await report_to(world, world.size() - 1);
  const error late =
      co_await outcome_of_taking(queue, {.timeout = world.rank() == 0 ? 20ms : forever});
  EXPECT_ERROR(late, errc::timed_out, "rank 0 timed out");
  if (!is_last(world)) co_await report_to(world, world.size() - 1);
  co_await expect_queue_usable(queue, gpu_of(world));
}

GPU_SCENARIO(cancelling_a_finish_ends_only_the_wait) {
  const device_queue queue = co_await open_test_queue(world);
  const tensor data = filled(1, gpu_of(world));
  test_stream stream(gpu_of(world));
  turn held = co_await queue.take_turn({.stream = stream});
  stream.stall();
  held.all_reduce(data, data);
  auto [e] = co_await held.finish(asio::cancel_after(5ms, asio::as_tuple));
  EXPECT_ERROR(e, errc::cancelled, "finish");
  stream.resume();
  co_await held.finish();
  co_await held.finish();
  EXPECT(value_of(data) == world.size());
}

GPU_SCENARIO(an_operation_awaited_inside_a_turn_ends_at_the_turns_timeout) {
  const device_queue queue = co_await open_test_queue(world);
  const test_stream stream(gpu_of(world));
  co_await world.barrier();
  turn held = co_await queue.take_turn({.timeout = 1s, .stream = stream});
  co_await expect_gpus_usable(world);
  const error e = co_await outcome_of(held.finish());
  EXPECT_IN(e.message(), e.message().find("before it had finished its turn") != std::string::npos);
  co_await expect_broken(world, queue);
}

/// The last rank's stream never reaches its kernel, and yet its turn ends in time.
GPU_SCENARIO(a_turn_on_the_gpu_can_time_out_or_be_aborted) {
  for (const bool aborts : {false, true}) {
    const device_queue queue = co_await open_test_queue(world);
    const tensor data = filled(1, gpu_of(world));
    test_stream stream(gpu_of(world));
    co_await world.barrier();
    const std::chrono::nanoseconds timeout = world.rank() == 0 && !aborts ? 1s : forever;
    turn held = co_await queue.take_turn({.timeout = timeout, .stream = stream});
    if (is_last(world)) stream.stall();
    held.all_reduce(data, data);
    const pending<> done = held.finish(eager);
    co_await world.barrier();
    if (aborts && world.rank() == 0) queue.abort();
    const error e = co_await outcome_of(done.wait());
    const std::string_view cause = aborts ? "aborted by rank 0" : "rank 0 timed out after 1 s";
    EXPECT_IN(e.message(), e.message().find(cause) != std::string::npos);
    EXPECT(!stream.expired());
    stream.resume();
    co_await expect_broken(world, queue);
  }
}

/// The tensors come from convene's pool, which NCCL may register with the graph.
GPU_SCENARIO(a_graph_replays_its_calls) {
  const device gpu = gpu_of(world);
  const device_queue queue = co_await open_test_queue(world);
  const tensor input = filled(0, gpu);
  const tensor sum = filled(0, gpu);
  const tensor shifted = filled(0, gpu);
  const test_stream stream(gpu);
  turn held = co_await queue.take_turn({.stream = stream});
  std::optional<test_graph> graph;
  const error refused = refusal_of([&] {
    graph.emplace(held, gpu, [&] {
      held.all_reduce(input, sum);
      held.send_recv(batch().send(input, next_rank(world)).recv(shifted, previous_rank(world)));
    });
  });
  co_await held.finish();
  if (co_await shares_a_process(world)) {
    EXPECT_ERROR(refused, errc::unsupported, "can deadlock");
    co_return;
  }
  EXPECT_IN(refused.message(), !refused);

  for (int round = 1; round <= 3; ++round) {
    const tensor produced = filled(round * (world.rank() + 1), gpu);
    held = co_await queue.take_turn({.stream = stream});
    stream.copy(input, produced);
    held.launch(graph->executable, graph->calls);
    held.all_reduce(sum, sum);
    co_await held.finish();
    EXPECT(value_of(sum) == round * sum_of_ranks(world) * world.size());
    EXPECT(value_of(shifted) == round * (previous_rank(world) + 1));
  }
  if (world.size() == 1) co_return;

  // NCCL's abort cannot return while the graph exists, and nothing may wait for it.
  held = co_await queue.take_turn({.stream = stream});
  if (!is_last(world)) held.launch(graph->executable, graph->calls);
  const error e = co_await outcome_of(held.finish());
  EXPECT_ERROR(e, errc::mismatch, "call 1 of rank 0 launches recording 1");
  held = {};
  co_await expect_broken(world, queue);
  co_await expect_queue_usable(co_await open_test_queue(world), gpu);
}

GPU_SCENARIO(ranks_must_capture_alike) {
  if (world.size() == 1) co_return;
  if (co_await shares_a_process(world)) co_return;
  const device_queue queue = co_await open_test_queue(world);
  const tensor data = filled(1, gpu_of(world));
  const test_stream stream(gpu_of(world));
  turn held = co_await queue.take_turn({.stream = stream});
  std::optional<test_graph> graph;
  const auto call = [&] { held.all_reduce(data, data); };
  is_last(world) ? call() : static_cast<void>(graph.emplace(held, gpu_of(world), call));
  const error e = co_await outcome_of(held.finish());
  EXPECT_ERROR(e, errc::mismatch, "call 1 of rank 0 begins recording 1");
}

/// NCCL's destroy waits for the graph. The timeout is less than that of a destroy.
GPU_SCENARIO(a_graph_that_outlives_its_queue_holds_up_nothing) {
  if (co_await shares_a_process(world)) co_return;
  const device gpu = gpu_of(world);
  const device_queue queue = co_await open_test_queue(world);
  const tensor data = filled(1, gpu);
  const test_stream stream(gpu);
  turn held = co_await queue.take_turn({.stream = stream});
  const test_graph graph(held, gpu, [&] { held.all_reduce(data, data); });
  co_await held.finish();
  co_await queue.close();
  for (int round = 0; round < 10; ++round) co_await world.all_reduce(data, data, {.timeout = 4s});
}

/// Ranks are processes, and the last dies while the others' graphs wait for it.
NAMED_GPU_SCENARIO(a_rank_dies_in_a_turn) {
  const device gpu = gpu_of(world);
  const device_queue queue = co_await open_test_queue(world);
  const tensor data = filled(1, gpu);
  const test_stream stream(gpu);
  turn held = co_await queue.take_turn({.stream = stream});
  std::optional<test_graph> graph(std::in_place, held, gpu, [&] { held.all_reduce(data, data); });
  if (!is_last(world)) held.launch(graph->executable, graph->calls);
  const pending<> done = is_last(world) ? pending<>() : held.finish(eager);
  co_await report_to(world, world.size() - 1);
  if (is_last(world)) kill(getpid(), SIGKILL);
  const error e = co_await outcome_of(done.wait());
  EXPECT_ERROR(e, errc::peer_lost, fmt::format("rank {} was lost", world.size() - 1));
  graph.reset();
  co_await expect_queue_usable(co_await open_test_queue(co_await world.shrink()), gpu);
  say("survived");
}

}  // namespace
}  // namespace convene::test
