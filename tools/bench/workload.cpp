#include "workload.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace convene::bench {
namespace {

// The inputs repeat after a prime number of elements, which no segment size is a multiple of.
constexpr std::size_t period = 251;

/// For zero and for positive values in the normal range.
std::uint64_t half_bits(double value, int fraction_bits, int bias) {
  if (value == 0) return 0;
  int exponent = 0;
  const double fraction = std::frexp(static_cast<float>(value), &exponent);
  const auto rounded =
      static_cast<std::uint64_t>(std::nearbyint(std::ldexp(fraction, fraction_bits + 1)));
  return (static_cast<std::uint64_t>(exponent + bias - 2) << fraction_bits) + rounded;
}

/// `value` as an element, in the low bytes.
std::uint64_t bits_of(double value, dtype type) {
  if (type == dtype::float32) return std::bit_cast<std::uint32_t>(static_cast<float>(value));
  if (type == dtype::float64) return std::bit_cast<std::uint64_t>(value);
  if (type == dtype::float16) return half_bits(value, 10, 15);
  if (type == dtype::bfloat16) return half_bits(value, 7, 127);
  return static_cast<std::uint64_t>(value);
}

std::byte* element(const tensor_view& view, std::size_t index) {
  return static_cast<std::byte*>(view.data()) + index * size_of(view.dtype());
}

}  // namespace

workload::workload(const plan& p, std::size_t bytes, bool in_place, int own_rank, int ranks,
                   const std::function<tensor(const shape&)>& make_buffer)
    : op(p.op), reduction(p.reduction), rank(own_rank), size(ranks) {
  is_crowded_ = p.crowded;
  const bool exchanges = op == operation::all_to_all || op == operation::all_to_all_v;
  const bool splits = exchanges || op == operation::reduce_scatter || op == operation::scatter;
  const bool joins = exchanges || op == operation::all_gather || op == operation::all_gather_v ||
                     op == operation::gather;
  const auto n = static_cast<std::size_t>(size);
  piece = bytes / size_of(p.type) / (splits || joins ? n : 1);
  counts.assign(n, piece);
  in = in_storage_ = make_buffer(shape(splits ? piece * n : piece));
  out = out_storage_ = make_buffer(shape(joins ? piece * n : piece));
  if (p.rewrite) original_.resize(in.size_bytes());
  if (in_place) {
    const std::size_t own = splits || joins ? piece * static_cast<std::size_t>(rank) : 0;
    (splits ? out : in) = tensor_view(element(splits ? in : out, own), p.type, shape(piece));
  }
  for (std::size_t i = 0; reduces(op) && i < period; ++i) reduced_.push_back(reduced_at(i));
}

bool workload::can_be_in_place(operation op) {
  return op < operation::all_to_all && op != operation::broadcast && op != operation::barrier;
}

/// Small whole numbers. In a reduction few ranks count for each element, so every dtype is exact.
double workload::input_at(int source, std::size_t index) const {
  const std::size_t phase = index % period + static_cast<std::size_t>(source);
  if (!reduces(op))
    return static_cast<double>((phase + 16 * static_cast<std::size_t>(source)) % 127 + 1);
  if (phase % static_cast<std::size_t>(size) >= 4) return reduction == reduce_op::product ? 1 : 0;
  return static_cast<double>(phase / 2 % 3 + 1);
}

double workload::reduced_at(std::size_t index) const {
  double result = input_at(0, index);
  for (int source = 1; source < size; ++source) {
    const double value = input_at(source, index);
    if (reduction == reduce_op::product) result *= value;
    if (reduction == reduce_op::min) result = std::min(result, value);
    if (reduction == reduce_op::max) result = std::max(result, value);
    if (reduction == reduce_op::sum || reduction == reduce_op::average) result += value;
  }
  return reduction == reduce_op::average ? result / size : result;
}

double workload::expected_at(std::size_t index, int root) const {
  const std::size_t own = piece * static_cast<std::size_t>(rank);
  const auto source = static_cast<int>(index / piece);
  switch (op) {
    case operation::all_reduce:
    case operation::reduce:
      return reduced_[index % period];
    case operation::reduce_scatter:
      return reduced_[(own + index) % period];
    case operation::broadcast:
      return input_at(root, index);
    case operation::scatter:
      return input_at(root, own + index);
    case operation::all_to_all:
    case operation::all_to_all_v:
      return input_at(source, own + index % piece);
    case operation::ping_pong:
      return input_at(partner(), index);
    default:
      return input_at(source, index % piece);
  }
}

void workload::fill(int root) {
  std::memset(out.data(), 0x7F, out.size_bytes());
  const tensor_view& target = op == operation::broadcast && rank == root ? out : in;
  for (std::size_t i = 0; i < target.size(); ++i) {
    const std::uint64_t bits = bits_of(input_at(rank, i), target.dtype());
    std::memcpy(element(target, i), &bits, size_of(target.dtype()));
  }
  std::copy_n(element(target, 0), original_.size(), original_.data());
}

std::size_t workload::count_wrong(int root) const {
  if ((op == operation::reduce || op == operation::gather) && rank != root) return 0;
  if (op == operation::ping_pong && partner() < 0) return 0;
  std::size_t wrong = 0;
  for (std::size_t i = 0; i < out.size(); ++i) {
    const std::uint64_t bits = bits_of(expected_at(i, root), out.dtype());
    if (std::memcmp(element(out, i), &bits, size_of(out.dtype())) != 0) ++wrong;
  }
  return wrong;
}

double workload::bus_factor() const {
  if (op == operation::reduce || op == operation::broadcast || op == operation::ping_pong) return 1;
  return (op == operation::all_reduce ? 2.0 : 1.0) * (size - 1) / size;
}

}  // namespace convene::bench
