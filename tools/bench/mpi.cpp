// The harness around MPI: float32 sums, out of place.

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

  double serve(std::span<const workload> requests, int times) override {
    while (lanes_.size() < requests.size()) MPI_Comm_dup(world_, &lanes_.emplace_back());
    std::vector<MPI_Request> running(requests.size());
    std::vector<int> started(requests.size());
    std::vector<int> ended(requests.size());
    const auto start_next = [&](std::size_t i) {
      const workload& w = requests[i];
      w.prepare(started[i]++ % size_);
      MPI_Iallreduce(w.in.data(), w.out.data(), static_cast<int>(w.piece), MPI_FLOAT, MPI_SUM,
                     lanes_[i], &running[i]);
    };
    MPI_Barrier(world_);
    const auto start = clock::now();
    for (std::size_t i = 0; i < requests.size(); ++i) start_next(i);
    for (;;) {
      int count = 0;
      MPI_Waitsome(static_cast<int>(running.size()), running.data(), &count, ended.data(),
                   MPI_STATUSES_IGNORE);
      if (count == MPI_UNDEFINED) return seconds_since(start);
      for (const int index : std::span(ended).first(static_cast<std::size_t>(count))) {
        if (const auto i = static_cast<std::size_t>(index); started[i] < times) start_next(i);
      }
    }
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
  std::vector<MPI_Comm> lanes_;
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
