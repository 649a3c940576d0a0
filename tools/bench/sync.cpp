#include "sync.hpp"

#include <fmt/format.h>

#include <convene/convene.hpp>

#include "harness.hpp"
#include "statistics.hpp"

namespace convene::bench {
namespace {

using party = asio::awaitable<void>;

constexpr int batch_rounds = 10'000;
constexpr std::size_t batches = 15;

void check_round(bool right) {
  if (!right) throw std::runtime_error("a round's result was wrong");
}

party pass(barrier at, int /*number*/) {
  for (int i = 0; i < batch_rounds; ++i) check_round(co_await at.wait() < 2);
}

party hand_on(keyed_barrier<int> at, int number) {
  for (int i = 0; i < batch_rounds; ++i) {
    const std::optional<int> payload = number == 0 ? std::optional(i) : std::nullopt;
    check_round(co_await at.wait(0, number, payload) == i);
  }
}

party add_up(reduce_barrier at, int number) {
  for (int i = 0; i < batch_rounds; ++i) {
    const std::array input{i, number};
    const tensor sum = co_await at.wait(0, number, input);
    check_round(sum.as<int>()[0] == 2 * i);
  }
}

party pass_barriers(std::vector<communicator> world, int number) {
  const communicator& own = world[static_cast<std::size_t>(number)];
  for (int i = 0; i < batch_rounds / 10; ++i) co_await own.barrier();
}

/// A barrier needs nothing that the agreement has not done, so its time is the library's own.
class idle_backend final : public backend {
 public:
  std::string_view name() const override { return "idle"; }
  bool supports(const arguments& args) const override {
    return args.kind == operation_kind::barrier;
  }
  void start(const operation& op) override { op.finish(); }
  void cancel(const operation& op) noexcept override { op.finish(); }
};

class two_parties {
 public:
  asio::any_io_executor executor() { return io_.get_executor(); }

  std::vector<communicator> world_with(std::shared_ptr<backend> data_backend) {
    config settings;
    settings.backend = std::move(data_backend);
    return local_world(executor(), 2, settings);
  }

  /// The median over the batches, in microseconds. `cancellable` connects each wait to a signal.
  template <class Place>
  double time(party (*body)(Place, int), const Place& place, int rounds, bool cancellable = false) {
    std::vector<double> times(batches);
    for (double& time : times) {
      std::array<asio::cancellation_signal, 2> signals;
      std::vector<std::future<void>> done;
      const auto start = clock::now();
      for (asio::cancellation_signal& signal : signals) {
        const auto slot = cancellable ? signal.slot() : asio::cancellation_slot();
        done.push_back(asio::co_spawn(io_, body(place, static_cast<int>(done.size())),
                                      asio::bind_cancellation_slot(slot, asio::use_future)));
      }
      io_.restart();
      io_.run();
      time = 1e6 * seconds_since(start) / rounds;
      for (auto& result : done) result.get();
    }
    return median_of(times);
  }

 private:
  asio::io_context io_;
};

}  // namespace

int measure_sync(bool json) {
  two_parties two;
  const auto ex = two.executor();
  const auto through = [&](std::shared_ptr<backend> data_backend) {
    return two.time(pass_barriers, two.world_with(std::move(data_backend)), batch_rounds / 10);
  };
  const std::array<std::pair<std::string_view, double>, 7> figures{{
      {"barrier", two.time(pass, barrier(ex, 2), batch_rounds)},
      {"barrier, cancellable", two.time(pass, barrier(ex, 2), batch_rounds, true)},
      {"keyed_barrier", two.time(hand_on, keyed_barrier<int>(ex), batch_rounds)},
      {"reduce_barrier", two.time(add_up, reduce_barrier(ex, 2), batch_rounds)},
      {"communicator::barrier, no backend", through(nullptr)},
      {"communicator::barrier, idle backend", through(std::make_shared<idle_backend>())},
      {"communicator::barrier, barrier_backend", through(std::make_shared<barrier_backend>(ex))},
  }};
  if (!json) fmt::print("A round of two parties on one thread, in microseconds:\n");
  for (const auto& figure : figures) {
    const auto& [name, time] = figure;
    if (json) {
      fmt::print("{}\"{}\": {}", &figure == figures.data() ? "{" : ", ", name, time);
    } else {
      fmt::print("  {:<40} {:>7.2f}\n", name, time);
    }
  }
  if (json) fmt::print("}}\n");
  return 0;
}

}  // namespace convene::bench
