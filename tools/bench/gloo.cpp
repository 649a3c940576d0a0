// The harness around stock Gloo, with its own TCP transport on loopback: float32 sums, out of
// place. Start it with convene-run, and GLOO_STORE set to an empty folder.

#include <cstdlib>

#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/alltoall.h>
#include <gloo/barrier.h>
#include <gloo/broadcast.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

#include <convene/config.hpp>

#include "harness.hpp"

namespace convene::bench {
namespace {

using reduce_function = void (*)(void*, const void*, const void*, std::size_t);

class gloo_contender final : public contender {
 public:
  gloo_contender(const config& place, const char* folder) {
    gloo::rendezvous::FileStore store(folder);
    auto device = gloo::transport::tcp::CreateDevice("127.0.0.1");
    auto context = std::make_shared<gloo::rendezvous::Context>(place.rank, place.size);
    context->connectFullMesh(store, device);
    context_ = std::move(context);
  }

  static bool has(operation op) {
    return op == operation::all_reduce || op == operation::all_gather ||
           op == operation::all_to_all || op == operation::broadcast || op == operation::barrier;
  }

  int rank() const override { return context_->rank; }
  int size() const override { return context_->size; }

  double time(const workload& w, int times, int root) override {
    barrier();
    const auto start = clock::now();
    for (int i = 0; i < times; ++i) call(w, (root + i) % size());
    return seconds_since(start);
  }

  double greatest(double value) override {
    gloo::AllreduceOptions opts(context_);
    opts.setOutput(&value, 1);
    opts.setReduceFunction(static_cast<reduce_function>(gloo::max<double>));
    gloo::allreduce(opts);
    return value;
  }

  void barrier() {
    gloo::BarrierOptions opts(context_);
    gloo::barrier(opts);
  }

 private:
  template <class Options>
  Options with_buffers(const workload& w) const {
    Options opts(context_);
    if (w.op != operation::broadcast) opts.setInput(static_cast<float*>(w.in.data()), w.in.size());
    opts.setOutput(static_cast<float*>(w.out.data()), w.out.size());
    return opts;
  }

  void call(const workload& w, int root) {
    w.prepare(root);
    if (w.op == operation::all_reduce) {
      auto opts = with_buffers<gloo::AllreduceOptions>(w);
      opts.setReduceFunction(static_cast<reduce_function>(gloo::sum<float>));
      gloo::allreduce(opts);
    } else if (w.op == operation::all_gather) {
      auto opts = with_buffers<gloo::AllgatherOptions>(w);
      gloo::allgather(opts);
    } else if (w.op == operation::all_to_all) {
      auto opts = with_buffers<gloo::AlltoallOptions>(w);
      gloo::alltoall(opts);
    } else if (w.op == operation::broadcast) {
      auto opts = with_buffers<gloo::BroadcastOptions>(w);
      opts.setRoot(root);
      gloo::broadcast(opts);
    } else {
      barrier();
    }
  }

  std::shared_ptr<gloo::Context> context_;
};

}  // namespace
}  // namespace convene::bench

int main(int argc, char** argv) {
  using namespace convene::bench;
  return run_main(argc, argv, [](const plan& p) {
    if (!suits_peers(p) || !gloo_contender::has(p.op)) return unsupported_status;
    const char* folder = std::getenv("GLOO_STORE");
    if (folder == nullptr) throw std::invalid_argument("set GLOO_STORE to an empty folder");
    gloo_contender library(convene::config::from_environment(), folder);
    const int status = measure(p, library);
    library.barrier();
    return status;
  });
}
