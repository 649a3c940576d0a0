#pragma once

// What the scenarios of queues and turns share.

#include <numeric>

#include <convene/device_queue.hpp>

#include "nccl/device.hpp"

namespace convene::test {

/// Large enough for the scenarios' tensors, and quick to warm up on the stand-in.
inline constexpr std::size_t test_max_bytes = 32 << 10;

/// A queue on which every rank is a peer.
inline asio::awaitable<device_queue> open_test_queue(communicator group) {
  std::vector<int> peers(static_cast<std::size_t>(group.size()));
  std::iota(peers.begin(), peers.end(), 0);
  co_return co_await open_queue(group, {.max_bytes = test_max_bytes, .peers = peers});
}

inline asio::awaitable<error> outcome_of_taking(device_queue queue, turn_options opts = {}) {
  auto [e, taken] = co_await queue.take_turn(opts, asio::as_tuple);
  co_return e;
}

/// The error that a call of a turn throws.
template <class Call>
error refusal_of(Call call) try {
  call();
  return {};
} catch (const exception& e) {
  return e.error();
}

/// Checks with one turn that the queue still works.
inline step expect_queue_usable(device_queue queue, device where) {
  const test_stream stream(where);
  const tensor data = filled(queue.rank() + 1, where);
  turn held = co_await queue.take_turn({.stream = stream});
  held.all_reduce(data, data);
  co_await held.finish();
  EXPECT(value_of(data) == queue.size() * (queue.size() + 1) / 2);
}

/// A CUDA graph of a turn's calls.
class test_graph {
 public:
  template <class Calls>
  test_graph(turn& held, device where, Calls make_calls) : where_(where) {
    const using_gpu gpu(where_);
    gpu.check(cuda_calls().begin_capture(held.stream(), thread_local_capture));
    const error refused = refusal_of([&] { calls = held.record(make_calls); });
    void* captured = nullptr;
    gpu.check(cuda_calls().end_capture(held.stream(), &captured));
    if (!refused) gpu.check(cuda_calls().instantiate_graph(&executable, captured, 0));
    gpu.check(cuda_calls().destroy_graph(captured));
    if (refused) throw exception(refused);
  }
  test_graph(const test_graph&) = delete;
  test_graph& operator=(const test_graph&) = delete;
  ~test_graph() {
    const using_gpu gpu(where_);
    cuda_calls().destroy_executable(executable);
  }

  cuda_graph_exec executable = nullptr;
  recording calls;

 private:
  static constexpr int thread_local_capture = 1;

  device where_;
};

}  // namespace convene::test
