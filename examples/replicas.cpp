// A trainer pushes versions of its weights to two replicas, which serve requests meanwhile. One of
// them is slow, and is then killed. Neither holds up the trainer or the other replica.
//
//   convene-run -n 3 --keep-going replicas

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <string>

#include <convene/convene.hpp>

namespace {

using namespace std::chrono_literals;
using namespace asio::experimental::awaitable_operators;

constexpr int trainer = 0;
constexpr int unlucky_replica = 2;
constexpr int fatal_version = 30;
constexpr int last_version = 50;

asio::awaitable<void> work_for(std::chrono::milliseconds time) {
  asio::steady_timer timer(co_await asio::this_coro::executor, time);
  co_await timer.async_wait();
}

/// Every element is the version, so that a mixture of two would show.
convene::bundle make_weights(int version) {
  convene::bundle weights;
  weights.add("embedding", convene::tensor(convene::dtype::float32, {1000, 128}));
  weights.add("head.weight", convene::tensor(convene::dtype::float32, {128, 10}));
  weights.add("head.bias", convene::tensor(convene::dtype::float32, {10}));
  for (const auto& t : weights.tensors()) std::ranges::fill(t.as<float>(), version);
  return weights.set_metadata(std::to_string(version));
}

int version_of(const convene::manifest& m) { return std::stoi(std::string(m.metadata())); }

/// Each version has tensors of its own, since a pusher may still be sending an older one.
asio::awaitable<void> train(convene::bundle& latest, convene::condition changed) {
  for (int version = 1; version <= last_version; ++version) {
    co_await work_for(10ms);
    const auto guard = co_await changed.lock();
    latest = make_weights(version);
    changed.notify_all();
  }
}

/// A send waits for its receiver, so a slow replica skips versions and nothing piles up.
asio::awaitable<void> push(convene::communicator world, int replica, const convene::bundle& latest,
                           convene::condition changed) {
  int pushes = 0;
  for (int version = 0; version < last_version; ++pushes) {
    auto guard = co_await changed.lock();
    co_await changed.wait(guard, [&] { return version_of(latest.manifest()) > version; });
    guard.unlock();
    version = version_of(latest.manifest());
    if (const auto [e] = co_await convene::send_bundle(world, latest, replica, asio::as_tuple); e) {
      std::printf("trainer: gave up on replica %d at version %d, after %d pushes: %s\n", replica,
                  version, pushes, std::string(e.message()).c_str());
      co_return;
    }
  }
  std::printf("trainer: replica %d is up to date, after %d pushes\n", replica, pushes);
}

/// Receives into spare tensors, and swaps them in only once a version is whole.
asio::awaitable<void> update(convene::communicator world, convene::bundle& live) {
  const bool unlucky = world.rank() == unlucky_replica;
  convene::bundle spare = make_weights(0);
  while (version_of(live.manifest()) < last_version) {
    if (unlucky) co_await work_for(100ms);
    const convene::offer next = co_await convene::recv_offer(world, trainer);
    if (unlucky && version_of(next.manifest()) >= fatal_version)
      static_cast<void>(std::raise(SIGKILL));
    const convene::bundle received = co_await next.accept(convene::intake::into(spare));
    spare = std::exchange(live, received);
  }
}

/// A request reads the weights with no `co_await` in between, so they cannot be swapped under it.
asio::awaitable<void> serve(int rank, const convene::bundle& live) {
  int requests = 0;
  int version = 0;
  for (; version < last_version; ++requests) {
    co_await work_for(1ms);
    version = version_of(live.manifest());
    for (const auto& t : live.tensors()) {
      if (std::ranges::count(t.as<float>(), static_cast<float>(version)) != std::ssize(t))
        throw std::runtime_error("a request saw a mixture of versions");
    }
  }
  std::printf("replica %d: served %d requests, the last with version %d\n", rank, requests,
              version);
}

asio::awaitable<void> rank_main() {
  const auto executor = co_await asio::this_coro::executor;
  const auto world = co_await convene::connect(executor, convene::config::from_environment());
  if (world.size() != 3) throw std::invalid_argument("this example needs three ranks");
  convene::bundle weights = make_weights(0);
  if (world.rank() == trainer) {
    const convene::condition changed(executor);
    co_await (train(weights, changed) && push(world, 1, weights, changed) &&
              push(world, 2, weights, changed));
  } else {
    co_await (serve(world.rank(), weights) && update(world, weights));
  }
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
