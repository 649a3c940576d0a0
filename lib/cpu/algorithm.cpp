#include "cpu/algorithm.hpp"

#include "cpu/direct.hpp"
#include "cpu/gloo_algorithms.hpp"
#include "cpu/gloo_transport.hpp"

namespace convene::cpu {
namespace {

using detail::op_kind;

// The bytes that cost as much as one more step of an algorithm.
constexpr std::size_t step_cost_on_host = std::size_t{8} << 10;
constexpr std::size_t step_cost_on_network = std::size_t{64} << 10;
// Past this, a message to every peer costs more than Gloo's logarithmic steps.
constexpr int max_flat_size = 16;
constexpr int max_flat_barrier = 4;

algorithm choose_direct(const group_facts& group, op_kind kind, std::size_t bytes) noexcept {
  if (kind == op_kind::barrier && group.size > max_flat_barrier) return algorithm::barrier;
  if (!is_reduction(kind) || group.size == 1) return algorithm::exchange;
  if (kind == op_kind::reduce_scatter) return algorithm::reduce_at_receivers;
  // The busiest rank takes (n - 1) inputs in one step, or 2 (n - 1) / n of one in two.
  const auto n = static_cast<double>(group.size);
  const auto step_cost =
      static_cast<double>(group.one_host ? step_cost_on_host : step_cost_on_network);
  return static_cast<double>(bytes) * (n - 1) * (n - 2) <= step_cost * n
             ? algorithm::reduce_at_receivers
             : algorithm::reduce_in_shares;
}

bool gloo_can(const group_facts& group, const mesh::signature& sig) noexcept {
  const bool has_count = sig.kind != op_kind::barrier && sig.kind != op_kind::all_to_all_v;
  // A split must hear from every rank directly, so that it has seen each open the new lane.
  return group.size > 1 && sig.kind != op_kind::reduce_scatter && sig.kind != op_kind::split &&
         (sig.flags & mesh::signature::reproducible) == 0 && (sig.count > 0 || !has_count);
}

bool gloo_is_better(const group_facts& group, const mesh::signature& sig,
                    std::size_t bytes) noexcept {
  const auto type = static_cast<dtype>(sig.type);
  // Gloo would have to carry them as float32, which doubles the traffic.
  if (is_reduction(sig.kind) && size_of(type) == 2) return false;
  const bool small = bytes <= step_cost_on_network &&
                     bytes * static_cast<std::size_t>(group.size - 1) <= step_cost_on_network;
  if (group.size <= max_flat_size) return !group.one_host && !small;
  return !group.one_host || sig.kind == op_kind::broadcast ||
         (sig.kind == op_kind::all_reduce && bytes <= step_cost_on_network);
}

}  // namespace

algorithm choose(const group_facts& group, const mesh::signature& sig) noexcept {
  const std::size_t bytes = sig.count * size_of(static_cast<dtype>(sig.type));
  const bool gloo = group.preference != algorithm_kind::direct && gloo_can(group, sig) &&
                    (group.preference == algorithm_kind::gloo || gloo_is_better(group, sig, bytes));
  return gloo ? algorithm::gloo : choose_direct(group, sig.kind, bytes);
}

algorithms::algorithms() noexcept = default;

algorithms::~algorithms() = default;

task algorithms::make(algorithm chosen, call& c) {
  switch (chosen) {
    case algorithm::exchange:
      return direct::exchange(c);
    case algorithm::barrier:
      return direct::barrier(c);
    case algorithm::reduce_at_receivers:
      return direct::reduce_at_receivers(c);
    case algorithm::reduce_in_shares:
      return direct::reduce_in_shares(c);
    case algorithm::gloo:
      break;
  }
  if (!gloo_) gloo_ = std::make_unique<gloo_runtime>();
  return run_on_gloo(c, *gloo_);
}

}  // namespace convene::cpu
