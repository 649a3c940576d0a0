// A prefill service hands paged KV caches to a decode service, by the request's id. Each side has
// its own pool and block table, and no block is copied on the way. Clients go away at any moment,
// and their blocks return to both pools.
//
//   convene-run -n 2 paged_cache

#include <algorithm>
#include <array>
#include <cstdio>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <convene/convene.hpp>

namespace {

using namespace std::chrono_literals;

constexpr int prefill_rank = 0;
constexpr int decode_rank = 1;
constexpr std::size_t layers = 4;
constexpr std::size_t pool_blocks = 256;
constexpr std::size_t block_floats = 1024;

/// Keys and values for each layer, in blocks that are handed out in no particular order.
class block_pool {
 public:
  explicit block_pool(int seed) : free_(pool_blocks) {
    std::iota(free_.begin(), free_.end(), 0);
    std::ranges::shuffle(free_, std::mt19937(static_cast<unsigned>(seed)));
  }

  /// One request's blocks, which go back to the pool when it is destroyed.
  class lease {
   public:
    lease(block_pool& pool, std::size_t count) : pool_(pool) {
      if (count > pool.free_.size()) throw std::runtime_error("the pool is full");
      ids_.assign(pool.free_.end() - static_cast<std::ptrdiff_t>(count), pool.free_.end());
      pool.free_.resize(pool.free_.size() - count);
    }
    lease(const lease&) = delete;
    lease& operator=(const lease&) = delete;
    ~lease() { pool_.free_.insert(pool_.free_.end(), ids_.begin(), ids_.end()); }

    /// One entry covers these blocks in every layer. They are along dimension 1.
    convene::bundle cache() const {
      return convene::bundle().add("kv", convene::blocks(pool_.memory_, ids_, 1));
    }

    std::span<float> block(std::size_t layer, std::size_t index) const {
      return pool_.memory_.as<float>().subspan((layer * pool_blocks + ids_[index]) * block_floats,
                                               block_floats);
    }

   private:
    block_pool& pool_;
    std::vector<std::size_t> ids_;
  };

  std::size_t free_blocks() const { return free_.size(); }

 private:
  convene::tensor memory_{convene::dtype::float32,
                          convene::shape(layers, pool_blocks, block_floats)};
  std::vector<std::size_t> free_;
};

/// What a router would tell both services. A client that leaves does so after `patience`.
struct request {
  int id;
  std::size_t blocks;
  std::chrono::milliseconds prefill_time;
  std::chrono::milliseconds patience;

  std::string key() const { return "request " + std::to_string(id); }

  /// A stand-in for the model's keys and values.
  float value(std::size_t layer, std::size_t block) const {
    return static_cast<float>(id * 1000) + static_cast<float>(layer * blocks + block);
  }
};

constexpr std::array<request, 5> requests{{
    {1, 40, 30ms, 1min},
    {2, 25, 1min, 50ms},  // Its client leaves during the prefill.
    {3, 60, 0ms, 1min},
    {4, 10, 0ms, 50ms},  // Its client leaves while the decode service has no room for it.
    {5, 33, 10ms, 1min},
}};
constexpr int queued_request = 4;

asio::awaitable<void> pause(std::chrono::milliseconds time) {
  asio::steady_timer timer(co_await asio::this_coro::executor, time);
  co_await timer.async_wait();
}

asio::awaitable<void> prefill(convene::communicator world, block_pool& pool, request r) {
  const block_pool::lease held(pool, r.blocks);
  co_await pause(r.prefill_time);
  for (std::size_t layer = 0; layer < layers; ++layer) {
    for (std::size_t b = 0; b < r.blocks; ++b)
      std::ranges::fill(held.block(layer, b), r.value(layer, b));
  }
  // Whether this succeeds or is cancelled, nothing reads the blocks once it has ended.
  co_await convene::send_keyed(world, r.key(), held.cache(), decode_rank);
}

asio::awaitable<void> decode(convene::communicator world, block_pool& pool, request r) {
  if (r.id == queued_request) co_await pause(1min);
  const block_pool::lease held(pool, r.blocks);
  co_await convene::recv_keyed(world, r.key(), convene::any_rank,
                               convene::intake::into(held.cache()));
  for (std::size_t layer = 0; layer < layers; ++layer) {
    for (std::size_t b = 0; b < r.blocks; ++b) {
      if (std::cmp_not_equal(std::ranges::count(held.block(layer, b), r.value(layer, b)),
                             block_floats))
        throw std::logic_error("a block has the wrong values");
    }
  }
}

/// Runs one service's part of a request, and cancels it when the client leaves.
asio::awaitable<void> serve(convene::communicator world, block_pool& pool, request r) {
  const auto part = world.rank() == prefill_rank ? prefill : decode;
  const char* outcome = "handed over";
  try {
    co_await asio::co_spawn(world.get_executor(), part(world, pool, r),
                            asio::cancel_after(r.patience));
  } catch (const std::system_error& e) {
    if (e.code() != asio::error::operation_aborted && e.code() != convene::errc::cancelled) throw;
    outcome = "cancelled";
  }
  if (world.rank() == decode_rank)
    std::printf("request %d: %zu blocks, %s\n", r.id, r.blocks, outcome);
}

asio::awaitable<void> rank_main() {
  using namespace asio::experimental::awaitable_operators;
  auto world = co_await convene::connect(co_await asio::this_coro::executor,
                                         convene::config::from_environment());
  if (world.size() != 2) throw std::invalid_argument("run it with convene-run -n 2");
  block_pool pool(world.rank());
  const auto one = [&](std::size_t i) { return serve(world, pool, requests[i]); };
  co_await (one(0) && one(1) && one(2) && one(3) && one(4));
  std::printf("%s: %zu of %zu blocks are free\n",
              world.rank() == prefill_rank ? "prefill" : "decode", pool.free_blocks(), pool_blocks);
  co_await world.barrier();  // A service that left now would fail the other's last requests.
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
