// convene-bench: every operation is awaited from a coroutine, as a user would.

#include <asio/experimental/parallel_group.hpp>

#include <convene/convene.hpp>

#include "blocking.hpp"
#include "failures.hpp"
#include "graphs.hpp"
#include "growth.hpp"
#include "harness.hpp"
#include "initiate.hpp"
#include "joining.hpp"
#include "latency.hpp"
#include "overlap.hpp"
#include "resharding.hpp"
#include "responsiveness.hpp"
#include "stalls.hpp"
#include "sync.hpp"
#include "transfers.hpp"
#include "views.hpp"

namespace convene::bench {
namespace {

class convene_contender final : public contender {
 public:
  convene_contender()
      : world_(run_for_result(
            io_, connect(io_.get_executor(), config::from_environment(), asio::use_future))) {}

  int rank() const override { return world_.rank(); }
  int size() const override { return world_.size(); }

  double time(const workload& w, int times, int first_root) override {
    return run_for_result(io_, asio::co_spawn(io_, batch(w, times, first_root), asio::use_future));
  }

  double serve(std::span<const workload> requests, int times) override {
    while (lanes_.size() < requests.size()) lanes_.push_back(world_.lane(lanes_.size()));
    return run_for_result(io_, asio::co_spawn(io_, serve_all(requests, times), asio::use_future));
  }

  tensor allocate(dtype type, const shape& extents) override {
    return world_.allocate(type, extents);
  }

  double greatest(double value) override {
    const std::span one(&value, 1);
    run_for_result(io_, world_.all_reduce(one, one, {.op = reduce_op::max}, asio::use_future));
    return value;
  }

  void close() { run_for_result(io_, world_.close(asio::use_future)); }

 private:
  asio::awaitable<double> batch(const workload& w, int times, int root) {
    const int partner = w.partner();
    co_await world_.barrier();
    const auto start = clock::now();
    for (int i = 0; i < times; ++i, root = root + 1 == w.size ? 0 : root + 1) {
      w.prepare(root);
      if (w.op != operation::ping_pong) {
        co_await initiate(world_, w, root);
      } else if (partner >= 0) {
        if (w.rank < partner) co_await world_.send(w.in, partner);
        co_await world_.recv(w.out, partner);
        if (w.rank > partner) co_await world_.send(w.in, partner);
      }
    }
    co_return seconds_since(start);
  }

  static asio::awaitable<void> request(const communicator& lane, const workload& w, int times) {
    const options opts{.op = w.reduction, .timeout = std::chrono::seconds(10)};
    for (int i = 0; i < times; ++i) {
      w.prepare(i % w.size);
      co_await lane.all_reduce(w.in, w.out, opts);
    }
  }

  asio::awaitable<double> serve_all(std::span<const workload> requests, int times) {
    const auto failure = world_.failed(eager);
    using spawned = decltype(asio::co_spawn(io_, asio::awaitable<void>(), asio::deferred));
    std::vector<spawned> all;
    all.reserve(requests.size());
    for (const workload& w : requests)
      all.push_back(asio::co_spawn(io_, request(lanes_[all.size()], w, times), asio::deferred));
    co_await world_.barrier();
    const auto start = clock::now();
    const auto [order, errors] =
        co_await asio::experimental::make_parallel_group(std::move(all))
            .async_wait(asio::experimental::wait_for_all(), asio::deferred);
    for (const std::exception_ptr& thrown : errors) {
      if (thrown) std::rethrow_exception(thrown);
    }
    co_return seconds_since(start);
  }

  asio::io_context io_;
  communicator world_;
  std::vector<communicator> lanes_;
};

}  // namespace
}  // namespace convene::bench

int main(int argc, char** argv) {
  using namespace convene::bench;
  return run_main(argc, argv, [](const plan& p) {
    const bool trying = p.time_per_size.count() == 0;
    switch (p.instead) {
      case study::responsiveness:
        return measure_responsiveness(p.json);
      case study::failures:
        return measure_failures(p.json);
      case study::stalls:
        return measure_stalls(p.json);
      case study::sync:
        return measure_sync(p.json);
      case study::transfers:
        return measure_transfers(p.json, trying);
      case study::graphs:
        return measure_graphs(p.json, trying);
      case study::latency:
        return measure_latency(p.json, trying);
      case study::overlap:
        return measure_overlap(p.json, p.sizes.back());
      case study::growth:
        return measure_growth(p.json, p.local_ranks);
      case study::joining:
        return measure_joining(p.json, trying);
      case study::views:
        return measure_views(p.json, trying);
      case study::resharding:
        return measure_resharding(p.json, trying);
      case study::none:
        break;
    }
    convene_contender library;
    const int status = measure(p, library);
    library.close();
    return status;
  });
}
