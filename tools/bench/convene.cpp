// convene-bench: every operation is awaited from a coroutine, as a user would.

#include <convene/convene.hpp>

#include "blocking.hpp"
#include "failures.hpp"
#include "harness.hpp"
#include "responsiveness.hpp"
#include "sync.hpp"

namespace convene::bench {
namespace {

/// The call that `w` describes. They all have one type, which a coroutine can await.
auto initiate(const communicator& world, const workload& w, int root) {
  const options opts{.op = w.reduction};
  switch (w.op) {
    case operation::all_reduce:
      return world.all_reduce(w.in, w.out, opts);
    case operation::reduce:
      return world.reduce(w.in, w.out, root, opts);
    case operation::reduce_scatter:
      return world.reduce_scatter(w.in, w.out, opts);
    case operation::broadcast:
      return world.broadcast(w.out, root);
    case operation::all_gather:
      return world.all_gather(w.in, w.out);
    case operation::all_gather_v:
      return world.all_gather_v(w.in, w.out, w.counts);
    case operation::gather:
      return world.gather(w.in, w.out, root);
    case operation::scatter:
      return world.scatter(w.in, w.out, root);
    case operation::all_to_all:
      return world.all_to_all(w.in, w.out);
    case operation::all_to_all_v:
      return world.all_to_all_v(w.in, w.out, w.counts, w.counts);
    default:
      return world.barrier();
  }
}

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
    if (p.responsiveness) return measure_responsiveness(p.json);
    if (p.failures) return measure_failures(p.json);
    if (p.sync) return measure_sync(p.json);
    convene_contender library;
    const int status = measure(p, library);
    library.close();
    return status;
  });
}
