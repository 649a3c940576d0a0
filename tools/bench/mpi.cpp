// The harness around blocking MPI calls: float32 sums, out of place.

#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include "harness.hpp"

namespace convene::bench {
namespace {

class mpi_contender final : public contender {
 public:
  mpi_contender() {
    MPI_Comm_rank(world_, &rank_);
    MPI_Comm_size(world_, &size_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  double time(const workload& w, int times, int root) override {
    counts_.assign(w.counts.size(), static_cast<int>(w.piece));
    offsets_.clear();
    for (int r = 0; r < size_; ++r) offsets_.push_back(r * static_cast<int>(w.piece));
    MPI_Barrier(world_);
    const auto start = clock::now();
    for (int i = 0; i < times; ++i, root = root + 1 == size_ ? 0 : root + 1) call(w, root);
    return seconds_since(start);
  }

  double greatest(double value) override {
    double result = 0;
    MPI_Allreduce(&value, &result, 1, MPI_DOUBLE, MPI_MAX, world_);
    return result;
  }

 private:
  int call(const workload& w, int root) const {
    w.prepare(root);
    const void* in = w.in.data();
    void* out = w.out.data();
    const auto n = static_cast<int>(w.piece);
    switch (w.op) {
      case operation::all_reduce:
        return MPI_Allreduce(in, out, n, MPI_FLOAT, MPI_SUM, world_);
      case operation::reduce:
        return MPI_Reduce(in, out, n, MPI_FLOAT, MPI_SUM, root, world_);
      case operation::reduce_scatter:
        return MPI_Reduce_scatter_block(in, out, n, MPI_FLOAT, MPI_SUM, world_);
      case operation::broadcast:
        return MPI_Bcast(out, n, MPI_FLOAT, root, world_);
      case operation::barrier:
        return MPI_Barrier(world_);
      case operation::all_gather:
        return MPI_Allgather(in, n, MPI_FLOAT, out, n, MPI_FLOAT, world_);
      case operation::all_gather_v:
        return MPI_Allgatherv(in, n, MPI_FLOAT, out, counts_.data(), offsets_.data(), MPI_FLOAT,
                              world_);
      case operation::gather:
        return MPI_Gather(in, n, MPI_FLOAT, out, n, MPI_FLOAT, root, world_);
      case operation::scatter:
        return MPI_Scatter(in, n, MPI_FLOAT, out, n, MPI_FLOAT, root, world_);
      case operation::all_to_all:
        return MPI_Alltoall(in, n, MPI_FLOAT, out, n, MPI_FLOAT, world_);
      case operation::all_to_all_v:
        return MPI_Alltoallv(in, counts_.data(), offsets_.data(), MPI_FLOAT, out, counts_.data(),
                             offsets_.data(), MPI_FLOAT, world_);
      case operation::ping_pong:
        break;
    }
    const int partner = w.partner();
    if (partner < 0) return MPI_SUCCESS;
    if (rank_ < partner) MPI_Send(in, n, MPI_FLOAT, partner, 0, world_);
    MPI_Recv(out, n, MPI_FLOAT, partner, 0, world_, MPI_STATUS_IGNORE);
    return rank_ < partner ? MPI_SUCCESS : MPI_Send(in, n, MPI_FLOAT, partner, 0, world_);
  }

  MPI_Comm world_ = MPI_COMM_WORLD;
  int rank_ = 0;
  int size_ = 0;
  std::vector<int> counts_;
  std::vector<int> offsets_;
};

}  // namespace
}  // namespace convene::bench

int main(int argc, char** argv) {
  using namespace convene::bench;
  return run_main(argc, argv, [](const plan& p) {
    if (!suits_peers(p)) return unsupported_status;
    MPI_Init(nullptr, nullptr);
    mpi_contender library;
    const int status = measure(p, library);
    MPI_Finalize();
    return status;
  });
}
