#pragma once

#include <cstring>
#include <functional>
#include <vector>

#include <convene/tensor.hpp>

#include "plan.hpp"

namespace convene::bench {

/// One rank's buffers for one operation at one size, with known contents.
class workload {
 public:
  workload(const plan& p, std::size_t bytes, bool in_place, int own_rank, int ranks,
           const std::function<tensor(const shape&)>& make_buffer);

  static bool can_be_in_place(operation op);

  /// Sets the input, and fills the output with wrong values.
  void fill(int root);

  /// Called before each operation. With `plan::rewrite` it writes the input again, so that no other
  /// core has it in its cache. With `plan::crowded` it delays the root.
  void prepare(int root) const {
    if (!original_.empty() && (op != operation::broadcast || rank == root))
      std::memcpy((op == operation::broadcast ? out : in).data(), original_.data(),
                  original_.size());
    if (!is_crowded_ || rank != root) return;
    const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(10);
    while (std::chrono::steady_clock::now() < until) continue;
  }

  /// How many elements of the output are wrong, after `fill` and one operation.
  std::size_t count_wrong(int root) const;

  /// The other end of a ping-pong; -1 for the last of an odd number of ranks.
  int partner() const { return (rank ^ 1) < size ? rank ^ 1 : -1; }

  /// The size that is reported: the larger buffer's.
  std::size_t bytes() const { return std::max(in.size_bytes(), out.size_bytes()); }

  /// nccl-tests' ratio of bus bandwidth to algorithm bandwidth.
  double bus_factor() const;

  const operation op;
  const reduce_op reduction;
  const int rank;
  const int size;
  std::size_t piece = 0;            ///< The elements that one rank gives to, or gets from, another.
  std::vector<std::size_t> counts;  ///< `piece`, for every rank.
  tensor_view in;
  tensor_view out;  ///< Also the data of a broadcast.

 private:
  double input_at(int source, std::size_t index) const;
  double reduced_at(std::size_t index) const;
  double expected_at(std::size_t index, int root) const;

  std::vector<std::byte> original_;  // A copy of the input, if that is to be rewritten.
  bool is_crowded_ = false;
  tensor in_storage_;
  tensor out_storage_;
  std::vector<double> reduced_;  // One period of the reduction's result.
};

}  // namespace convene::bench
