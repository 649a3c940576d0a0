#pragma once

// Times one operation on a GPU in each of the ways that it can be called.

#include <memory>
#include <vector>

#include <convene/convene.hpp>

#include "bare_nccl.hpp"
#include "blocking.hpp"
#include "harness.hpp"

namespace convene::bench {

enum class way { bare, awaited, in_turn };

/// A step is `calls` operations and then a wait for the last. An awaited step has one.
struct step_plan {
  tensor in;
  tensor out;
  int calls = 1;
};

/// In seconds, on the slowest rank.
struct step_time {
  double whole = 0;
  double per_call = 0;  ///< The host's time to put one operation on the stream. 0 if it is awaited.
};

/// One rank of both convene and bare NCCL. The loop has no work left whenever bare NCCL blocks, so
/// no peer is left waiting.
class gpu_rank {
 public:
  /// With `to_self` the operation is a send with its receive, and otherwise an all-reduce.
  gpu_rank(const config& settings, bool to_self)
      : to_self_(to_self),
        gpu_(device::cuda(*settings.cuda_device)),
        world_(run_for_result(io_, connect(io_.get_executor(), settings, asio::use_future))),
        bare_(share_id(), world_.rank(), world_.size()) {}

  /// Required before a step in a turn.
  void open_queue(std::size_t max_bytes) {
    queue_ = run_for_result(
        io_, convene::open_queue(world_, {.max_bytes = max_bytes}, asio::use_future));
  }

  /// Allocates with cudaMalloc, as nccl-tests does.
  tensor allocate(std::size_t count) const {
    void* data = nullptr;
    check(cudaMalloc(&data, count * sizeof(float)));
    return {tensor_view(data, dtype::float32, shape(count), gpu_), {data, cudaFree}};
  }

  /// Throws if the result is wrong. This also warms up: NCCL may connect anew for a new size.
  void verify(way w, const step_plan& step) {
    // Small whole numbers, whose sums are exact in any order.
    constexpr std::size_t period = 1021;
    const auto rank = static_cast<std::size_t>(world_.rank());
    const auto ranks = static_cast<std::size_t>(world_.size());
    std::vector<float> host(step.in.size());
    for (std::size_t i = 0; i < host.size(); ++i) host[i] = static_cast<float>(i % period + rank);
    copy(step.in.data(), host.data(), step.in.size_bytes(), cudaMemcpyHostToDevice);
    check(cudaMemsetAsync(step.out.data(), 0xff, step.out.size_bytes(), stream_.get()));
    time(w, step, 1);
    copy(host.data(), step.out.data(), step.out.size_bytes(), cudaMemcpyDeviceToHost);
    const std::size_t sum_of_ranks = ranks * (ranks - 1) / 2;
    for (std::size_t i = 0; i < host.size(); ++i) {
      const auto expected =
          static_cast<float>(to_self_ ? i % period + rank : i % period * ranks + sum_of_ranks);
      if (host[i] == expected) continue;
      throw std::runtime_error(fmt::format("element {} of {} is {}, not {}, after {} operation", i,
                                           host.size(), host[i], expected,
                                           w == way::bare ? "a bare" : "convene's"));
    }
  }

  /// The mean of `times` steps.
  step_time time(way w, const step_plan& step, int times) {
    const step_time own =
        run_for_result(io_, asio::co_spawn(io_, run_steps(w, step, times), asio::use_future));
    std::array seconds{own.whole / times, own.per_call / times};
    run_for_result(io_,
                   world_.all_reduce(seconds, seconds, {.op = reduce_op::max}, asio::use_future));
    return {.whole = seconds[0], .per_call = seconds[1]};
  }

  void close() {
    bare_.close();
    if (queue_) run_for_result(io_, queue_.close(asio::use_future));
    run_for_result(io_, world_.close(asio::use_future));
  }

 private:
  static std::shared_ptr<CUstream_st> make_stream() {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return {stream, cudaStreamDestroy};
  }

  ncclUniqueId share_id() {
    ncclUniqueId id{};
    if (world_.rank() == 0) check(ncclGetUniqueId(&id));
    run_for_result(io_, world_.broadcast(tensor_view(&id, dtype::uint8, shape(sizeof id)), 0,
                                         asio::use_future));
    return id;
  }

  void copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind direction) {
    check(cudaMemcpyAsync(to, from, bytes, direction, stream_.get()));
    check(cudaStreamSynchronize(stream_.get()));
  }

  /// Returns the steps' total times. One more step comes first, to bring the ranks together.
  asio::awaitable<step_time> run_steps(way w, step_plan step, int times) {
    const options opts{.stream = stream_.get()};
    auto start = clock::now();
    double in_calls = 0;
    for (int i = -1; i < times; ++i) {
      if (i == 0) {
        start = clock::now();
        in_calls = 0;
      }
      if (w == way::bare) {
        in_calls += call_bare(step);
        check(cudaStreamSynchronize(stream_.get()));
      } else if (w == way::in_turn) {
        turn held = co_await queue_.take_turn({.stream = stream_.get()});
        in_calls += call_in(held, step);
        co_await held.finish();
      } else if (to_self_) {
        const pending<> sent = world_.send(step.in, world_.rank(), opts, eager);
        co_await world_.recv(step.out, world_.rank(), opts);
        if (!sent.ready()) co_await sent.wait();
      } else {
        co_await world_.all_reduce(step.in, step.out, opts);
      }
    }
    co_return step_time{.whole = seconds_since(start), .per_call = in_calls / step.calls};
  }

  // These return the seconds that the step's calls took.

  double call_bare(const step_plan& step) {
    const auto start = clock::now();
    for (int call = 0; call < step.calls; ++call) {
      to_self_ ? bare_.send_to_self(step.in, step.out, world_.rank(), stream_.get())
               : bare_.all_reduce(step.in, step.out, stream_.get());
    }
    return seconds_since(start);
  }

  double call_in(turn& held, const step_plan& step) const {
    const batch own = batch().send(step.in, world_.rank()).recv(step.out, world_.rank());
    const auto start = clock::now();
    for (int call = 0; call < step.calls; ++call)
      to_self_ ? held.send_recv(own) : held.all_reduce(step.in, step.out);
    return seconds_since(start);
  }

  bool to_self_;
  device gpu_;
  std::shared_ptr<CUstream_st> stream_ = make_stream();
  asio::io_context io_;
  communicator world_;
  device_queue queue_;
  bare_nccl bare_;
};

}  // namespace convene::bench
