// Device tensors, and their order with the user's streams. These run on real GPUs too.

#include <algorithm>
#include <bit>
#include <cmath>
#include <deque>
#include <random>

#include <asio/bind_executor.hpp>
#include <asio/cancel_after.hpp>
#include <asio/consign.hpp>

#include <convene/connect.hpp>

#include "nccl/device.hpp"

namespace convene::test {
namespace {

// Scenarios that stall a stream first reduce a tensor of the same size, so that NCCL has connected.

/// `data` is all zeros, until `producer` makes it all sevens in a while.
struct late_input {
  explicit late_input(device gpu) : source(filled(7, gpu)), data(filled(0, gpu)), producer(gpu) {
    producer.stall(100ms);
    producer.copy(data, source);
  }

  const tensor source;
  const tensor data;
  test_stream producer;
};

GPU_SCENARIO(input_follows_the_stream_as_it_stood) {
  co_await expect_gpus_usable(world);
  const device gpu = gpu_of(world);
  const late_input input(gpu);
  co_await world.all_reduce(input.data, input.data, {.stream = input.producer});
  EXPECT_IN("after the producer", value_of(input.data) == 7 * world.size());

  test_stream busy(gpu);
  const pending<> started = world.all_reduce(input.source, input.data, {.stream = busy}, eager);
  busy.stall();
  co_await started.wait();
  EXPECT(!busy.expired());
}

GPU_SCENARIO(an_event_can_stand_for_the_stream) {
  co_await expect_gpus_usable(world);
  const device gpu = gpu_of(world);
  const late_input input(gpu);
  const cuda::pooled_event produced = using_gpu(gpu)->record(input.producer);
  co_await world.all_reduce(input.data, input.data, {.after = produced.get()});
  EXPECT(value_of(input.data) == 7 * world.size());

  // With an event, only the launch thread checks the pointers.
  std::array<int, 4> host{};
  const tensor_view disguised(host.data(), dtype::int32, shape(4), gpu);
  const error e =
      co_await outcome_of(world.all_reduce(disguised, disguised, {.after = produced.get()}));
  EXPECT_IN(e.message(), e.message().find("is not on a GPU") != std::string_view::npos);
}

GPU_SCENARIO(a_consumer_waits_while_the_host_does_not) {
  co_await expect_gpus_usable(world);
  const device gpu = gpu_of(world);
  const tensor data = filled(3, gpu);
  const tensor copy = filled(0, gpu);
  test_stream producer(gpu);
  const test_stream consumer(gpu);
  producer.stall();
  const pending<> sum = world.all_reduce(data, data, {.stream = producer}, eager);
  co_await sum.enqueued(consumer);
  consumer.copy(copy, data);
  co_await world.barrier();  // Host operations are not held up.
  co_await pause(20ms);
  EXPECT(!sum.ready() && !producer.expired());
  producer.resume();
  co_await sum.wait();
  EXPECT(value_of(copy, consumer) == 3 * world.size());
  co_await sum.enqueued(consumer);

  std::array host{1};
  const pending<> on_host = world.all_reduce(host, host, eager);
  co_await on_host.enqueued(consumer);
  EXPECT(on_host.ready() && host[0] == world.size());
  const pending<> rejected = world.broadcast(data, -1, eager);
  const error e = co_await outcome_of(rejected.enqueued(consumer));
  EXPECT_ERROR(e, errc::invalid_argument, "the root is -1");
}

GPU_SCENARIO(enqueued_sees_through_a_tokens_adaptors) {
  co_await expect_gpus_usable(world);
  const device gpu = gpu_of(world);
  const std::array data{filled(1, gpu), filled(1, gpu)};
  test_stream producer(gpu);
  const test_stream consumer(gpu);
  producer.stall();
  const options opts{.stream = producer};
  std::vector<pending<>> sums;
  // With several threads, Asio's `cancel_after` needs a strand.
  const auto on_strand = asio::bind_executor(co_await asio::this_coro::executor, eager);
  sums.push_back(world.all_reduce(data[0], data[0], opts, asio::cancel_after(1h, on_strand)));
  sums.push_back(world.all_reduce(data[1], data[1], opts, asio::consign(eager, data[1])));
  for (const pending<>& sum : sums) co_await sum.enqueued(consumer);
  EXPECT(!producer.expired());
  producer.resume();
  co_await wait_all(sums);
  EXPECT(value_of(data[1]) == world.size());
}

/// The last rank alone makes the mistake, and every rank gets the error.
step expect_rejection(communicator world, tensor_view bad, options opts, errc code,
                      std::string text) {
  const tensor good = filled(1, gpu_of(world), bad.size());
  const bool culprit = world.rank() == world.size() - 1;
  const tensor_view data = culprit ? bad : tensor_view(good);
  if (!culprit) opts = {};
  const error e = co_await outcome_of(world.all_reduce(data, data, opts));
  EXPECT_ERROR(e, code, text);
  EXPECT(names_only(e, world.size() - 1));
  co_await expect_gpus_usable(world);
}

GPU_SCENARIO(bad_device_arguments_are_rejected) {
  const device gpu = gpu_of(world);
  const tensor data = filled(1, gpu, 8);
  std::array<int, 4> host{};
  const auto view = [](void* start, device where) {
    return tensor_view(start, dtype::int32, shape(4), where);
  };
  constexpr errc invalid = errc::invalid_argument;
  co_await expect_rejection(world, view(host.data(), gpu), {}, invalid, "is not on a GPU");
  co_await expect_rejection(world, view(data.data(), device::cuda(99)), {}, invalid,
                            "the input is on cuda:99, but this rank's GPU is cuda:");
  co_await expect_rejection(world, view(static_cast<char*>(data.data()) + 1, gpu), {}, invalid,
                            "not aligned to its 4-byte elements");
  co_await expect_rejection(world, data, {.reproducible = true}, errc::unsupported, "reproducible");
  if (gpu_count() > 1) {
    const tensor other = filled(1, device::cuda((gpu.index() + 1) % gpu_count()));
    co_await expect_rejection(world, view(other.data(), gpu), {}, invalid, " is on cuda:");
    const test_stream foreign(other.device());
    const options opts{.stream = foreign};
    co_await expect_rejection(world, data, opts, invalid, "the stream is not one of cuda:");
  }
}

GPU_SCENARIO(a_capturing_stream_is_rejected) {
  const device gpu = gpu_of(world);
  const tensor data = filled(1, gpu);
  const pending<> sum = world.all_reduce(data, data, eager);
  co_await sum.wait();
  const test_stream capturing(gpu);
  constexpr int relaxed = 2;
  using_gpu(gpu).check(cuda_calls().begin_capture(capturing, relaxed));
  const error e = co_await outcome_of(world.all_reduce(data, data, {.stream = capturing}));
  EXPECT_ERROR(e, errc::invalid_argument, "the stream is being captured");
  const error consumer = co_await outcome_of(sum.enqueued(capturing));
  EXPECT_ERROR(consumer, errc::invalid_argument, "enqueued: the stream is being captured");
  const error own =
      co_await outcome_of(sum.enqueued(std::bit_cast<cuda_stream>(cuda::per_thread_stream)));
  EXPECT_ERROR(own, errc::invalid_argument, "cudaStreamPerThread");
  void* graph = nullptr;
  using_gpu(gpu).check(cuda_calls().end_capture(capturing, &graph));
  using_gpu(gpu).check(cuda_calls().destroy_graph(graph));
  co_await expect_gpus_usable(world);
}

GPU_SCENARIO(host_against_gpu_is_a_mismatch) {
  if (world.size() == 1) co_return;
  std::vector<int> host(1000);
  const tensor on_gpu = filled(1, gpu_of(world));
  const tensor_view data = world.rank() == 0 ? tensor_view(host) : tensor_view(on_gpu);
  const communicator lane = world.lane(1);
  co_await outcome_of(lane.all_reduce(data, data));
  const error cause = co_await lane.failed();
  EXPECT_ERROR(cause, errc::mismatch, "rank 0 called all_reduce(sum) of 1000 int32, but rank");
  EXPECT_ERROR(cause, errc::mismatch, "1000 int32 on a GPU");

  const communicator uneven = world.lane(2);
  const std::vector<std::size_t> none(static_cast<std::size_t>(world.size()));
  const tensor_view empty(nullptr, dtype::int32, shape(0), gpu_of(world));
  co_await uneven.all_to_all_v(empty, empty, none, none);
  const tensor_view given = world.rank() == 0 ? tensor_view() : empty;
  co_await uneven.all_reduce(given, given);
  co_await world.barrier();
  co_await outcome_of(uneven.all_to_all_v(given, given, none, none));
  const error mismatch = co_await uneven.failed();
  EXPECT_ERROR(mismatch, errc::mismatch, "all_to_all_v of int32 on a GPU");

  error e;
  if (world.rank() == 0) e = co_await outcome_of(world.recv(host, 1));
  if (world.rank() == 1) e = co_await outcome_of(world.send(on_gpu, 0));
  if (world.rank() < 2) EXPECT_ERROR(e, errc::mismatch, "rank 1 sends 1000 int32 on a GPU");
  co_await expect_gpus_usable(world);
}

GPU_SCENARIO(a_tensor_is_allocated_in_stream_order) {
  const device gpu = gpu_of(world);
  co_await expect_gpus_usable(world);
  test_stream stream(gpu);
  stream.stall();
  const tensor data(dtype::int32, shape(10, 100), gpu, stream);
  EXPECT(data.device() == gpu && data.size() == 1000);
  const pending<> sum = world.all_reduce(data, data, {.stream = stream}, eager);
  stream.resume();
  co_await sum.wait();
  EXPECT(value_of(data) == 0 && !stream.expired());
  EXPECT(tensor(dtype::int8, shape(0), gpu).device() == gpu);

  const auto allocation_error = [](std::size_t count, device where) {
    try {
      const tensor unused(dtype::int8, shape(count), where);
    } catch (const exception& e) {
      return e.error();
    }
    return error();
  };
  const error too_large = allocation_error(std::size_t{1} << 46U, gpu);
  EXPECT_ERROR(too_large, errc::limit_exceeded, "tensor: allocating 70368744177664 bytes on cuda:");
  const error nowhere = allocation_error(1, device::cuda(99));
  EXPECT_ERROR(nowhere, errc::invalid_argument, "tensor: cannot use cuda:99: this process sees");
  EXPECT(using_gpu(gpu)->api.take_last_error() == cuda::success);
}

/// NCCL scales each input, so it is exact only for a power of two.
GPU_SCENARIO(a_float_average_is_close) {
  std::array value{static_cast<float>(world.rank() + 1)};
  const tensor data = upload(value, gpu_of(world));
  co_await world.all_reduce(data, data, {.op = reduce_op::average});
  download(value, data);
  EXPECT(std::abs(value[0] - static_cast<float>(world.size() + 1) / 2) < 1e-5F);
}

GPU_SCENARIO(an_average_over_one_rank_writes_every_element) {
  const communicator alone = co_await world.split(world.rank(), 0);
  std::vector<float> values(4097, 3);
  const tensor in = upload(values, gpu_of(world));
  const tensor out(in.dtype(), in.shape(), in.device());
  co_await alone.all_reduce(in, out, {.op = reduce_op::average});
  download(values, out);
  EXPECT(values == std::vector<float>(values.size(), 3));
}

/// Each rank initiates the same operations, but takes the groups in an order of its own.
step reduce_in_any_order(communicator world, std::vector<communicator> groups) {
  std::mt19937 dice(static_cast<unsigned>(world.rank()));
  for (int round = 0; round < 10; ++round) {
    std::deque<std::pair<tensor, int>> sums;
    std::vector<pending<>> started;
    std::ranges::shuffle(groups, dice);
    for (const communicator& group : groups) {
      const int value = static_cast<int>(group.id() % 1000);
      const tensor& data =
          sums.emplace_back(filled(value, gpu_of(world)), value * group.size()).first;
      started.push_back(group.all_reduce(data, data, eager));
      if (dice() % 2 == 0) co_await asio::post(asio::deferred);
    }
    co_await wait_all(started);
    for (const auto& [data, sum] : sums) EXPECT(value_of(data) == sum);
  }
}

GPU_SCENARIO(groups_and_worlds_share_a_gpu) {
  std::vector groups{world, world.lane(1)};
  groups.push_back(co_await world.split(world.rank() % 2, -world.rank()));
  groups.push_back(co_await world.split(0, -world.rank()));
  config settings = config::from_environment();
  // Processes make more worlds, the last with its ranks reversed.
  for (int more = 0; settings.size > 1 && more < 2; ++more) {
    settings.name = fmt::format("world {}", more);
    settings.cuda_device = gpu_of(world).index();
    if (more == 1) settings.rank = settings.size - 1 - settings.rank;
    groups.push_back(co_await connect(world.get_executor(), settings));
    co_await world.barrier();
  }
  co_await reduce_in_any_order(world, groups);
}

/// Ranks are processes, and make a world in which the first has no GPU.
GPU_SCENARIO(a_world_may_have_ranks_without_a_gpu) {
  config settings = config::from_environment();
  if (settings.size == 1) co_return;
  const device gpu = gpu_of(world);
  const bool is_router = settings.rank == 0;
  settings.name = "mixed";
  if (!is_router) settings.cuda_device = gpu.index();
  const communicator mixed = co_await connect(world.get_executor(), settings);
  co_await expect_usable(mixed);
  const communicator workers = co_await mixed.split(is_router ? -1 : 0, 0);
  if (workers) co_await expect_gpus_usable(workers);

  const tensor data = filled(mixed.rank(), gpu);
  if (mixed.rank() == 1 && mixed.size() > 2) co_await mixed.send(data, 2);
  if (mixed.rank() == 2) co_await mixed.recv(data, 1);
  EXPECT(value_of(data) == (mixed.rank() == 2 ? 1 : mixed.rank()));

  std::vector<int> host(data.size());
  error e;
  if (mixed.rank() == 0) e = co_await outcome_of(mixed.recv(host, 1));
  if (mixed.rank() == 1) e = co_await outcome_of(mixed.send(data, 0));
  if (mixed.rank() < 2) EXPECT_ERROR(e, errc::mismatch, "rank 1 sends 1000 int32 on a GPU");

  const tensor_view given = is_router ? tensor_view(host) : tensor_view(data);
  e = co_await outcome_of(mixed.all_reduce(given, given));
  EXPECT_ERROR(e, errc::unsupported, "the tensors are on a GPU, but rank 0 has none");
  co_await expect_usable(mixed);
  co_await mixed.close();
}

}  // namespace
}  // namespace convene::test
