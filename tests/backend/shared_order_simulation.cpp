// Several worlds on the same few GPUs, in each of which a GPU has another rank.

#include <deque>
#include <list>
#include <numeric>

#include <catch2/catch_test_macros.hpp>

#include "backend/agreement.hpp"
#include "mesh/network.hpp"

namespace convene::test {
namespace {

struct shared_barrier : mesh::operation {
  detail::op_args args{detail::op_kind::barrier, {}, {}, 0, {}};
  std::optional<backends::agreement::entry> entry;
};

/// One GPU's rank in one world. Like an engine, it looks for work only when something wakes it.
struct gpu_rank {
  gpu_rank(network& links, int rank)
      : net(links), protocol(links.protocol_of(rank)), order(protocol, true) {}

  network& net;
  mesh::protocol& protocol;
  backends::agreement order;
  std::list<shared_barrier> running;
  std::size_t unbegun = 0;
  bool awake = false;
};

struct shared_gpu {
  backends::shared_order order;
  std::deque<gpu_rank> by_world;
  std::vector<std::pair<std::size_t, std::uint64_t>> started;  // World and sequence number.
};

class sharing_simulation {
 public:
  explicit sharing_simulation(std::uint64_t seed)
      : dice_(seed), size_(2 + dice_.rank(3)), gpus_(static_cast<std::size_t>(size_)) {
    std::vector<int> ranks(gpus_.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    for (std::size_t world = 0, count = 2 + dice_.below(2); world < count; ++world) {
      network& net = worlds_.emplace_back(dice_, size_, mesh::limits{4096, SIZE_MAX});
      std::swap(ranks[0], ranks[dice_.below(ranks.size())]);
      const std::size_t operations = 1 + dice_.below(5);
      for (std::size_t g = 0; g < gpus_.size(); ++g) {
        gpu_rank& r = gpus_[g].by_world.emplace_back(net, ranks[g]);
        r.unbegun = operations;
        r.order.share(gpus_[g].order, world, [&r, this] { r.awake = true, ++wakings; });
      }
    }
  }

  void run() {
    const auto step_all = [this] {
      bool progress = false;
      for (shared_gpu& gpu : gpus_) {
        for (std::size_t world = 0; world < worlds_.size(); ++world) {
          for (std::size_t choice = 0; choice < 3; ++choice) progress |= act(gpu, world, choice);
        }
      }
      return progress;
    };
    const auto any = [this](int g) {
      shared_gpu& gpu = gpus_[static_cast<std::size_t>(g)];
      const std::size_t world = dice_.below(worlds_.size());
      return act(gpu, world, dice_.below(3));
    };
    run_until_quiet(dice_, size_, [](std::size_t) {}, any, step_all);
    for (const shared_gpu& gpu : gpus_) {
      for (const gpu_rank& r : gpu.by_world) require(r.running.empty(), "every operation ends");
      require(gpu.started == gpus_[0].started, "all GPUs have one order");
    }
  }

  long wakings = 0;

 private:
  bool act(shared_gpu& gpu, std::size_t world, std::size_t choice) {
    gpu_rank& r = gpu.by_world[world];
    if (choice == 0) return r.net.serve_all_links(r.protocol.rank());
    if (choice == 1 && r.unbegun > 0) {
      --r.unbegun;
      shared_barrier& b = r.running.emplace_back();
      r.protocol.operations.begin_collective(b, r.protocol.world(), {.kind = b.args.kind});
      r.order.begin(b.entry.emplace(b, b.args, pool_));
      return true;
    }
    if (r.protocol.operations.has_runnable()) {
      auto& b = static_cast<shared_barrier&>(r.protocol.operations.take_runnable());
      if (b.ctx != nullptr) r.order.advance(*b.entry);
      if (b.ctx == nullptr) r.running.remove_if([&b](const auto& other) { return &other == &b; });
    } else if (!std::exchange(r.awake, false)) {
      return false;
    }
    while (backends::agreement::entry* next = r.order.take_next()) {
      gpu.started.emplace_back(world, next->mesh_op.sequence);
      r.order.unblock(*next);
      r.order.confirm_done(*next);
    }
    return true;
  }

  dice dice_;
  const int size_;
  core::pool pool_;
  std::deque<network> worlds_;
  std::deque<shared_gpu> gpus_;
};

TEST_CASE("a world has one rank on a GPU") {
  backends::shared_order order;
  const backends::shared_order::registration taken(order, 7, [] {});
  CHECK_THROWS_AS(backends::shared_order::registration(order, 7, [] {}), exception);
}

TEST_CASE("worlds that share GPUs start their operations in one order", "[seeded]") {
  long wakings = 0;
  for (std::uint64_t seed = 0; seed < seeds_to_run(); ++seed) {
    CAPTURE(seed);
    sharing_simulation simulation(seed);
    REQUIRE_NOTHROW(simulation.run());
    wakings += simulation.wakings;
  }
  CHECK(wakings > 0);
}

}  // namespace
}  // namespace convene::test
