#include "cpu/algorithm.hpp"

#include <algorithm>

#include "cpu/direct.hpp"
#include "cpu/gloo_algorithms.hpp"
#include "cpu/gloo_transport.hpp"
#include "tensor/kernels.hpp"

namespace convene::cpu {
namespace {

using detail::op_kind;

// Much of this layer picks by elimination, and would run an unknown collective as a known one.
static_assert(std::ranges::count_if(detail::op_trait::table, detail::is_collective,
                                    &detail::op_trait::row::kind) == 12,
              "give the new collective an algorithm in choose and make, or else handle it in "
              "routes, run_on_gloo and has_even_messages; then count it here");

// Moving this many bytes takes as long as one more step of an algorithm.
constexpr std::size_t step_cost_on_host = std::size_t{8} << 10;
constexpr std::size_t step_cost_on_network = std::size_t{64} << 10;
// With more ranks than these, a message to every peer costs more than log2(size) steps.
constexpr int max_flat_size = 16;
constexpr int max_flat_barrier = 4;
constexpr std::size_t max_doubled = std::size_t{64} << 10;

/// Whether the group is large, and its inputs together so small that every rank can get them all.
/// `bytes` is one rank's input, but its output for `all_gather_v`, `scatter` and `reduce_scatter`.
bool suits_doubling(const group_facts& group, op_kind kind, std::size_t bytes) noexcept {
  if (group.size <= max_flat_size || bytes > max_doubled) return false;
  const auto n = static_cast<std::size_t>(group.size);
  switch (kind) {
    case op_kind::all_gather_v:
      return true;
    case op_kind::reduce_scatter:
      return bytes * n * n <= max_doubled;
    case op_kind::all_reduce:
    case op_kind::reduce:
    case op_kind::all_gather:
    case op_kind::gather:
    case op_kind::scatter:
    case op_kind::all_to_all:
      return bytes * n <= max_doubled;
    default:
      return false;
  }
}

/// `reduce_by_hosts` needs 1.5 ranks a host on average. A host with one rank gains nothing from it,
/// and does better with Gloo's larger chunks.
bool suits_hosts(const group_facts& group, op_kind kind) noexcept {
  return kind == op_kind::all_reduce && !group.one_host() &&
         2 * group.size >= 3 * group.spread->hosts;
}

algorithm choose_direct(const group_facts& group, op_kind kind, std::size_t bytes) noexcept {
  if (kind == op_kind::barrier && group.size > max_flat_barrier) return algorithm::barrier;
  if (!is_reduction(kind) || group.size == 1) return algorithm::exchange;
  if (kind == op_kind::reduce_scatter) return algorithm::reduce_at_receivers;
  // The busiest rank receives n - 1 inputs in one step, or 2 (n - 1) / n of an input in two. One
  // step wins if the difference costs no more than a step. The `min` only prevents overflow.
  const auto n = static_cast<std::size_t>(group.size);
  const std::size_t step_cost = group.one_host() ? step_cost_on_host : step_cost_on_network;
  return std::min(bytes, step_cost * n + 1) * (n - 1) * (n - 2) <= step_cost * n
             ? algorithm::reduce_at_receivers
             : algorithm::reduce_in_shares;
}

bool gloo_can(const group_facts& group, const mesh::signature& sig) noexcept {
  const bool has_count = sig.kind != op_kind::barrier && sig.kind != op_kind::all_to_all_v;
  // A split must receive from every rank directly, so that it has seen each open the new context.
  return group.size > 1 && sig.kind != op_kind::reduce_scatter && sig.kind != op_kind::split &&
         (sig.flags & mesh::signature::reproducible) == 0 && (sig.count > 0 || !has_count);
}

bool gloo_is_better(const group_facts& group, const mesh::signature& sig,
                    std::size_t bytes) noexcept {
  const auto type = static_cast<dtype>(sig.type);
  // Gloo would have to carry 16-bit floats as float32, which doubles the traffic.
  if (is_reduction(sig.kind) && kernels::is_half(type)) return false;
  const bool small = bytes <= step_cost_on_network &&
                     bytes * static_cast<std::size_t>(group.size - 1) <= step_cost_on_network;
  if (group.size <= max_flat_size) return !small;  // `choose` has ruled out one host.
  return !group.one_host() || sig.kind == op_kind::broadcast ||
         (sig.kind == op_kind::all_reduce && bytes <= step_cost_on_network);
}

}  // namespace

algorithm choose(const group_facts& group, const mesh::signature& sig) noexcept {
  const std::size_t bytes = sig.count * size_of(static_cast<dtype>(sig.type));
  if (group.preference == algorithm_kind::gloo && gloo_can(group, sig)) return algorithm::gloo;
  // A few ranks on one host always do best with a direct algorithm, so the rules below skip them.
  if (group.one_host() && group.size <= max_flat_size) return choose_direct(group, sig.kind, bytes);
  if (suits_doubling(group, sig.kind, bytes)) return algorithm::doubling;
  if (group.preference == algorithm_kind::automatic && gloo_is_better(group, sig, bytes) &&
      gloo_can(group, sig)) {
    return suits_hosts(group, sig.kind) ? algorithm::reduce_by_hosts : algorithm::gloo;
  }
  return choose_direct(group, sig.kind, bytes);
}

mesh::operation::exposure exposure_for(const detail::op_args& args, int rank) noexcept {
  using enum mesh::operation::exposure;
  // A reduction in place overwrites its input. If that were exposed, the write would have to wait
  // until a peer had read the input into its own cache.
  const auto offset = reinterpret_cast<std::uintptr_t>(args.out.data) -
                      reinterpret_cast<std::uintptr_t>(args.in.data);
  if (is_reduction(args.kind) && args.uses_output(rank) && offset < args.in.bytes()) return none;
  // Memory outside the arena is read by `process_vm_readv`. A fold gains nothing by that, since it
  // already reads the ring in place. A gather would move work from idle senders to its busy root.
  return is_reduction(args.kind) || args.kind == op_kind::gather ? arena_only : any;
}

algorithms::algorithms() noexcept = default;

algorithms::~algorithms() = default;

task algorithms::make(const group_facts& group, const mesh::signature& sig, call& c) {
  switch (choose(group, sig)) {
    case algorithm::exchange:
      return direct::exchange(c);
    case algorithm::barrier:
      return direct::barrier(c);
    case algorithm::reduce_at_receivers:
      return direct::reduce_at_receivers(c);
    case algorithm::reduce_in_shares:
      return direct::reduce_in_shares(c);
    case algorithm::doubling:
      return direct::doubling(c);
    case algorithm::reduce_by_hosts:
      return reduce_by_hosts(c, *group.spread, gloo());
    case algorithm::gloo:
      break;
  }
  return run_on_gloo(c, gloo());
}

gloo_runtime& algorithms::gloo() {
  if (!gloo_) gloo_ = std::make_unique<gloo_runtime>();
  return *gloo_;
}

}  // namespace convene::cpu
