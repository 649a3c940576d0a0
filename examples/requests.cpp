// Requests that run concurrently on every rank, each on its own lane. One times out, one has a bug,
// and then a rank dies; the others are unharmed.
//
//   convene-run -n 3 --keep-going requests

#include <csignal>
#include <cstdio>
#include <vector>

#include <asio/experimental/awaitable_operators.hpp>

#include <convene/convene.hpp>

namespace {

using namespace std::chrono_literals;

constexpr int stuck_request = 2;
constexpr int buggy_request = 3;

asio::awaitable<void> handle(convene::communicator world, int id) {
  const convene::communicator lane = world.lane(static_cast<std::uint64_t>(id));
  const bool last = lane.rank() == lane.size() - 1;

  // A stand-in for work, which brings each rank to the requests in an order of its own.
  asio::steady_timer work(lane.get_executor(), (id + lane.rank()) % 3 * 10ms);
  co_await work.async_wait();
  // Nothing is sent, so this ends only when rank 0 drops the lane.
  if (id == stuck_request && last && lane.size() > 1) co_await lane.recv({}, 0, asio::as_tuple);

  std::vector<int> data(id == buggy_request && last ? 7 : 8, id);
  const convene::options opts{.timeout = id == stuck_request ? 100ms : 1min};
  const auto [e] = co_await lane.all_reduce(data, data, opts, asio::as_tuple);
  if (lane.rank() != 0) co_return;
  if (e) {
    std::printf("request %d failed: %s\n", id, std::string(e.message()).c_str());
  } else {
    std::printf("request %d: %d, from %d ranks\n", id, data[0], lane.size());
  }
}

asio::awaitable<void> rank_main() {
  using namespace asio::experimental::awaitable_operators;
  auto world = co_await convene::connect(co_await asio::this_coro::executor,
                                         convene::config::from_environment());
  co_await (handle(world, 1) && handle(world, 2) && handle(world, 3) && handle(world, 4));
  if (world.size() == 1) co_return;

  // The death may reach a rank before the barrier's end does, so its error is ignored.
  co_await world.barrier(asio::as_tuple);
  if (world.rank() == world.size() - 1) static_cast<void>(std::raise(SIGKILL));
  const convene::error cause = co_await world.failed();
  if (world.rank() == 0) std::printf("%s\n", std::string(cause.message()).c_str());
  world = co_await world.shrink();
  co_await handle(world, 5);
  co_await world.close();
}

}  // namespace

int main() try {
  asio::io_context io;
  auto done = asio::co_spawn(io, rank_main(), asio::use_future);
  io.run();
  done.get();
} catch (const std::exception& e) {
  std::fprintf(stderr, "%s\n", e.what());
  return 1;
}
