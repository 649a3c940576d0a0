// Overlaps a backward pass with the all-reduce of its gradient, as DistributedDataParallel does:
// each bucket starts on its way as soon as it is computed. It prints the time that this saves over
// reducing each bucket before computing the next.
//
//   convene-run -n 2 buckets
//
// A progress thread moves the data meanwhile. It saves most with a core of its own, or on a slow
// network; where all cores are busy it can save nothing.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

#include <convene/convene.hpp>

namespace {

constexpr std::size_t buckets = 8;
constexpr std::size_t bucket_size = 1 << 18;
constexpr std::size_t steps = 5;

using gradient = std::vector<std::vector<float>>;
using milliseconds = std::chrono::duration<double, std::milli>;

/// Stands in for some layers' backward pass. Its results are whole numbers, whose sums are exact.
void backward(std::vector<float>& bucket, std::size_t index, std::size_t step, int rank) {
  std::uint64_t state = (index * steps + step) * 1024 + static_cast<std::uint64_t>(rank);
  for (float& value : bucket) {
    state = state * 6364136223846793005 + 1442695040888963407;
    value = static_cast<float>(state >> 56);
  }
}

asio::awaitable<milliseconds> train_step(convene::communicator world, gradient& grad,
                                         std::size_t step, bool overlap) {
  co_await world.barrier();
  const auto start = std::chrono::steady_clock::now();
  std::vector<convene::pending<>> reductions;
  for (std::size_t index = buckets; index-- > 0;) {
    backward(grad[index], index, step, world.rank());
    reductions.push_back(world.all_reduce(grad[index], grad[index], convene::eager));
    if (!overlap) co_await reductions.back().wait();
  }
  co_await convene::wait_all(reductions);
  co_return std::chrono::steady_clock::now() - start;
}

double median(std::vector<milliseconds> times) {
  std::ranges::sort(times);
  return times[times.size() / 2].count();
}

asio::awaitable<bool> rank_main(asio::any_io_executor progress) {
  const auto world = co_await convene::connect(progress, convene::config::from_environment());
  gradient plain(buckets, std::vector<float>(bucket_size));
  gradient overlapped = plain;
  std::vector<milliseconds> plain_times;
  std::vector<milliseconds> overlapped_times;
  bool same = true;
  // The two ways take turns, since a machine's speed drifts.
  for (std::size_t step = 0; step < steps; ++step) {
    plain_times.push_back(co_await train_step(world, plain, step, false));
    overlapped_times.push_back(co_await train_step(world, overlapped, step, true));
    same = same && plain == overlapped;
  }
  co_await world.close();

  if (world.rank() == 0) {
    const double before = median(plain_times);
    const double after = median(overlapped_times);
    std::printf("one after the other: %.2f ms a step\n", before);
    std::printf("overlapped: %.2f ms a step\n", after);
    std::printf("saved: %.2f ms, or %.0f%%\n", before - after, 100 * (before - after) / before);
    std::printf("The gradients %s.\n", same ? "match" : "DO NOT match");
  }
  co_return same;
}

}  // namespace

int main() try {
  asio::io_context io;
  asio::thread_pool progress(1);
  auto same = asio::co_spawn(io, rank_main(progress.get_executor()), asio::use_future);
  io.run();
  progress.join();
  return same.get() ? 0 : 1;
} catch (const std::exception& e) {
  std::fprintf(stderr, "%s\n", e.what());
  return 1;
}
