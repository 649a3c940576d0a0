// convene-gpu-bench: what awaiting an all-reduce costs, over calling NCCL and blocking.

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include <convene/convene.hpp>

#include "blocking.hpp"
#include "core/environment.hpp"
#include "harness.hpp"

namespace convene::bench {
namespace {

constexpr std::size_t mebibyte = std::size_t{1} << 20;
constexpr double most_extra_seconds = 10e-6;
constexpr double least_bandwidth_ratio = 0.98;
constexpr std::size_t bandwidth_counts_from = 16 * mebibyte;

constexpr const char* details =
    R"(Bare is ncclAllReduce and cudaStreamSynchronize on a communicator of its own.
A round times a batch of each, out of place, as long as on its slowest rank; a
time is the median over the rounds. The exit status is 1 if any result is
wrong, but not if a goal is missed.

Example: convene-run -n 2 convene-gpu-bench --sizes 8,16M)";

struct gpu_plan {
  std::vector<std::size_t> sizes{
      8, 1 << 10, 64 << 10, mebibyte, 16 * mebibyte, 64 * mebibyte, 256 * mebibyte};
  int rounds = 15;
  double batch_seconds = 0.02;
  bool to_self = false;
};

/// Returns the plan, or an exit status if it has printed help or an error.
std::variant<gpu_plan, int> parse_gpu_plan(int argc, char** argv) {
  gpu_plan p;
  CLI::App app("Times an awaited float32 all-reduce on GPUs against bare NCCL.");
  app.footer(details);
  app.add_option("--sizes", p.sizes, "In bytes (default: 8,1K,64K,1M,16M,64M,256M)")
      ->delimiter(',')
      ->transform(CLI::AsSizeValue(false).description(""))
      ->check(CLI::Range(sizeof(float), std::size_t{1} << 40).description(""));
  app.add_option("-r,--rounds", p.rounds, "For each size (default: 15)")
      ->check(CLI::Range(1, 1 << 20).description(""));
  app.add_option("-t,--time", p.batch_seconds, "Seconds for each batch (default: 0.02)")
      ->check(CLI::Range(0.0, 3600.0).description(""));
  app.add_flag(
      "--self", p.to_self,
      "Time a send to this rank itself with its receive. Unlike an all-reduce on one rank, "
      "which is a plain copy, that takes NCCL's real way to a launch");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& e) {
    return app.exit(e) == 0 ? 0 : 2;
  }
  return p;
}

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(fmt::format("CUDA: {}", cudaGetErrorString(status)));
}

void check(ncclResult_t status) {
  if (status == ncclSuccess) return;
  throw std::runtime_error(fmt::format("NCCL: {}", ncclGetErrorString(status)));
}

std::shared_ptr<CUstream_st> make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

/// Allocates with cudaMalloc, as nccl-tests does.
tensor allocate(std::size_t count, device gpu) {
  void* data = nullptr;
  check(cudaMalloc(&data, count * sizeof(float)));
  return {tensor_view(data, dtype::float32, shape(count), gpu), {data, cudaFree}};
}

/// NCCL as a program that may block would use it.
class bare_nccl {
 public:
  bare_nccl(const ncclUniqueId& id, int rank, int size) {
    settle(ncclCommInitRank(&comm_, size, id, rank));
  }
  bare_nccl(const bare_nccl&) = delete;
  bare_nccl& operator=(const bare_nccl&) = delete;
  ~bare_nccl() {
    if (comm_ != nullptr) ncclCommAbort(comm_);
  }

  void all_reduce(const tensor& in, const tensor& out, cudaStream_t stream) {
    settle(ncclAllReduce(in.data(), out.data(), in.size(), ncclFloat32, ncclSum, comm_, stream));
    check(cudaStreamSynchronize(stream));
  }

  void send_to_self(const tensor& in, const tensor& out, int rank, cudaStream_t stream) {
    check(ncclGroupStart());
    settle(ncclSend(in.data(), in.size(), ncclFloat32, rank, comm_, stream));
    settle(ncclRecv(out.data(), out.size(), ncclFloat32, rank, comm_, stream));
    settle(ncclGroupEnd());
    check(cudaStreamSynchronize(stream));
  }

  void close() {
    const ncclResult_t status = ncclCommDestroy(std::exchange(comm_, nullptr));
    if (status != ncclInProgress) check(status);
  }

 private:
  /// NCCL_COMM_BLOCKING=0 makes even this communicator non-blocking.
  void settle(ncclResult_t status) {
    while (status == ncclInProgress) check(ncclCommGetAsyncError(comm_, &status));
    check(status);
  }

  ncclComm_t comm_ = nullptr;
};

enum class way { bare, awaited };

struct comparison {
  double bare_seconds = 0;
  double awaited_seconds = 0;
};

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

/// One rank of both convene and bare NCCL. The loop has no work left whenever bare NCCL blocks, so
/// no peer is left waiting.
class gpu_rank {
 public:
  gpu_rank(const config& settings, bool to_self)
      : to_self_(to_self),
        gpu_(device::cuda(*settings.cuda_device)),
        world_(run_for_result(io_, connect(io_.get_executor(), settings, asio::use_future))),
        bare_(share_id(), world_.rank(), world_.size()) {}

  comparison compare(std::size_t count, const gpu_plan& p) {
    const tensor in = allocate(count, gpu_);
    const tensor out = allocate(count, gpu_);
    // This also warms up: NCCL may connect anew for a new size.
    verify(way::bare, in, out);
    verify(way::awaited, in, out);

    const double once = time(way::awaited, in, out, 1);
    const auto times = static_cast<int>(std::clamp(p.batch_seconds / once, 1.0, 1e6));
    std::vector<double> bare;
    std::vector<double> awaited;
    for (int round = 0; round < p.rounds; ++round) {
      // Bare NCCL and convene take turns to go first.
      if (round % 2 == 0) bare.push_back(time(way::bare, in, out, times));
      awaited.push_back(time(way::awaited, in, out, times));
      if (round % 2 == 1) bare.push_back(time(way::bare, in, out, times));
    }
    return {.bare_seconds = median(bare), .awaited_seconds = median(awaited)};
  }

  void close() {
    bare_.close();
    run_for_result(io_, world_.close(asio::use_future));
  }

 private:
  ncclUniqueId share_id() {
    ncclUniqueId id{};
    if (world_.rank() == 0) check(ncclGetUniqueId(&id));
    run_for_result(io_, world_.broadcast(tensor_view(&id, dtype::uint8, shape(sizeof id)), 0,
                                         asio::use_future));
    return id;
  }

  void verify(way w, const tensor& in, const tensor& out) {
    // Small whole numbers, whose sums are exact in any order.
    constexpr std::size_t period = 1021;
    const auto rank = static_cast<std::size_t>(world_.rank());
    const auto ranks = static_cast<std::size_t>(world_.size());
    std::vector<float> host(in.size());
    for (std::size_t i = 0; i < host.size(); ++i) host[i] = static_cast<float>(i % period + rank);
    copy(in.data(), host.data(), in.size_bytes(), cudaMemcpyHostToDevice);
    check(cudaMemsetAsync(out.data(), 0xff, out.size_bytes(), stream_.get()));
    time(w, in, out, 1);
    copy(host.data(), out.data(), out.size_bytes(), cudaMemcpyDeviceToHost);
    const std::size_t sum_of_ranks = ranks * (ranks - 1) / 2;
    for (std::size_t i = 0; i < host.size(); ++i) {
      const auto expected =
          static_cast<float>(to_self_ ? i % period + rank : i % period * ranks + sum_of_ranks);
      if (host[i] == expected) continue;
      throw std::runtime_error(fmt::format("element {} of {} is {}, not {}, after the {} operation",
                                           i, host.size(), host[i], expected,
                                           w == way::bare ? "bare" : "awaited"));
    }
  }

  void copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind direction) {
    check(cudaMemcpyAsync(to, from, bytes, direction, stream_.get()));
    check(cudaStreamSynchronize(stream_.get()));
  }

  /// The seconds of one operation on the slowest rank.
  double time(way w, const tensor& in, const tensor& out, int times) {
    double seconds = w == way::bare
                         ? bare_batch(in, out, times)
                         : run_for_result(io_, asio::co_spawn(io_, awaited_batch(in, out, times),
                                                              asio::use_future));
    const std::span one(&seconds, 1);
    run_for_result(io_, world_.all_reduce(one, one, {.op = reduce_op::max}, asio::use_future));
    return seconds / times;
  }

  // In both batches the first operation is not timed: it brings the ranks into step.
  double bare_batch(const tensor& in, const tensor& out, int times) {
    auto start = clock::now();
    for (int i = -1; i < times; ++i) {
      if (i == 0) start = clock::now();
      to_self_ ? bare_.send_to_self(in, out, world_.rank(), stream_.get())
               : bare_.all_reduce(in, out, stream_.get());
    }
    return seconds_since(start);
  }

  asio::awaitable<double> awaited_batch(const_tensor_view in, tensor_view out, int times) {
    const options opts{.stream = stream_.get()};
    auto start = clock::now();
    for (int i = -1; i < times; ++i) {
      if (i == 0) start = clock::now();
      if (!to_self_) {
        co_await world_.all_reduce(in, out, opts);
        continue;
      }
      const pending<> sent = world_.send(in, world_.rank(), opts, eager);
      co_await world_.recv(out, world_.rank(), opts);
      if (!sent.ready()) co_await sent.wait();
    }
    co_return seconds_since(start);
  }

  bool to_self_;
  device gpu_;
  std::shared_ptr<CUstream_st> stream_ = make_stream();
  asio::io_context io_;
  communicator world_;
  bare_nccl bare_;
};

/// Prints a row at a time, and then whether each goal was met at all of its sizes.
class goal_table {
 public:
  goal_table(int ranks, bool to_self) {
    int version = 0;
    check(ncclGetVersion(&version));
    fmt::print("# float32 {} on {} ranks, NCCL {}.{}.{}\n", to_self ? "send to self" : "all_reduce",
               ranks, version / 10000, version / 100 % 100, version % 100);
    constexpr auto layout = "#{:>11} {:>11} {:>11} {:>10} {:>7} {:>10} {:>10} {:>7}\n";
    fmt::print(layout, "size", "bare", "awaited", "extra", "goal", "algbw", "of bare's", "goal");
    fmt::print(layout, "(B)", "(us)", "(us)", "(us)", "", "(GB/s)", "(%)", "");
  }

  void add(std::size_t bytes, const comparison& c) {
    const double extra = c.awaited_seconds - c.bare_seconds;
    const double ratio = c.bare_seconds / c.awaited_seconds;
    fmt::print(
        "{:12} {:11.2f} {:11.2f} {:10.2f} {:>7} {:10.2f} {:10.1f} {:>7}\n", bytes,
        c.bare_seconds * 1e6, c.awaited_seconds * 1e6, extra * 1e6,
        latency_.judge(extra <= most_extra_seconds),
        static_cast<double>(bytes) / c.awaited_seconds / 1e9, ratio * 100,
        bytes < bandwidth_counts_from ? "-" : bandwidth_.judge(ratio >= least_bandwidth_ratio));
    static_cast<void>(std::fflush(stdout));
  }

  void finish() const {
    fmt::print("# At most {:g} us more for each operation: {}\n", most_extra_seconds * 1e6,
               latency_.verdict());
    fmt::print("# At least {:g}% of the bandwidth from {} MiB: {}\n", least_bandwidth_ratio * 100,
               bandwidth_counts_from / mebibyte, bandwidth_.verdict());
  }

 private:
  struct goal {
    const char* judge(bool met) {
      ++sizes;
      misses += met ? 0 : 1;
      return met ? "met" : "missed";
    }

    std::string verdict() const {
      if (sizes == 0) return "not measured";
      return misses == 0 ? "met" : fmt::format("missed at {} of {} sizes", misses, sizes);
    }

    int sizes = 0;
    int misses = 0;
  };

  goal latency_;
  goal bandwidth_;
};

void measure_on_gpu(const gpu_plan& p) {
  config settings = config::from_environment();
  const auto local_rank = core::read_number("LOCAL_RANK", 0, config::max_size - 1);
  int devices = 0;
  check(cudaGetDeviceCount(&devices));
  settings.cuda_device = local_rank.value_or(settings.rank) % devices;
  check(cudaSetDevice(*settings.cuda_device));

  gpu_rank self(settings, p.to_self);
  std::optional<goal_table> table;
  if (settings.rank == 0) table.emplace(settings.size, p.to_self);
  for (const std::size_t bytes : p.sizes) {
    const std::size_t count = bytes / sizeof(float);
    const comparison c = self.compare(count, p);
    if (table) table->add(count * sizeof(float), c);
  }
  if (table) table->finish();
  self.close();
}

}  // namespace
}  // namespace convene::bench

int main(int argc, char** argv) try {
  using namespace convene::bench;
  const auto parsed = parse_gpu_plan(argc, argv);
  if (const int* status = std::get_if<int>(&parsed)) return *status;
  measure_on_gpu(std::get<gpu_plan>(parsed));
} catch (const std::exception& e) {
  std::fprintf(stderr, "convene-gpu-bench: %s\n", e.what());
  return 1;
}
