// convene-bench: every operation is awaited from a coroutine, as a user would.

#include <convene/convene.hpp>

#include "blocking.hpp"
#include "failures.hpp"
#include "graphs.hpp"
#include "growth.hpp"
#include "harness.hpp"
#include "initiate.hpp"
#include "latency.hpp"
#include "overlap.hpp"
#include "responsiveness.hpp"
#include "stalls.hpp"
#include "sync.hpp"
#include "transfers.hpp"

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

  asio::io_context io_;
  communicator world_;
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
      case study::none:
        break;
    }
    convene_contender library;
    const int status = measure(p, library);
    library.close();
    return status;
  });
}
