#pragma once

#include "contract/scenario.hpp"

namespace convene::test {

using detail::op_kind;

inline constexpr std::array data_collectives{
    op_kind::all_reduce, op_kind::reduce,       op_kind::reduce_scatter, op_kind::broadcast,
    op_kind::all_gather, op_kind::all_gather_v, op_kind::gather,         op_kind::scatter,
    op_kind::all_to_all, op_kind::all_to_all_v};

struct trial_settings {
  op_kind kind{};
  std::size_t count = 0;  ///< The elements in a piece; the `_v` operations vary it by rank.
  dtype type = dtype::int32;
  options opts = {};
  int root = 0;
  bool in_place = false;
  std::size_t misalignment = 0;
  bool omit_unused = false;
  std::uint64_t seed = 0;  ///< It also decides, for each rank, whether memory is from `allocate`.
  bytes (*generate)(dtype, std::size_t, std::uint64_t) = orderless_elements;
};

/// One collective on one rank, with buffers between guard bytes, and the oracle's result.
class trial {
 public:
  trial(communicator world, const trial_settings& settings);

  using call = decltype(communicator().barrier());
  call operation() const { return operation(in_, out_); }
  /// The same on other buffers, for which `input` and `expected_output` give the elements.
  call operation(const const_strided_view& in, const strided_view& out) const;
  bytes input() const;
  bytes expected_output() const;

  /// Called after success. Checks that the output is right, and that nothing else has been written.
  void verify() const;

  /// Overwrites the buffers, as their next user would. `verify` then checks that they stay so.
  void reuse();

  std::string description() const;

 private:
  std::size_t piece(int from, int to) const;
  bytes piece_data(int from, int to) const;

  communicator world_;
  trial_settings settings_;
  std::vector<std::size_t> send_counts_;
  std::vector<std::size_t> recv_counts_;
  tensor storage_;
  std::span<std::byte> memory_;
  bytes expected_memory_;
  tensor_view in_;
  tensor_view out_;
};

inline step run_trial(communicator world, trial_settings settings) {
  const trial t(std::move(world), settings);
  const error e = co_await outcome_of(t.operation());
  EXPECT_IN(fmt::format("in {}: {}", t.description(), e.message()), !e);
  t.verify();
}

}  // namespace convene::test
