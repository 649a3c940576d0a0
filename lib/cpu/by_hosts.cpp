#include "cpu/direct.hpp"
#include "cpu/gloo_algorithms.hpp"
#include "cpu/group_facts.hpp"
#include "tensor/kernels.hpp"

namespace convene::cpu {
namespace {

/// The arguments for a stage of `c`. An average is summed in the stages, and divided only once.
detail::op_args stage_of(const call& c) {
  detail::op_args args = c.args;
  if (args.opts.op == reduce_op::average) args.opts.op = reduce_op::sum;
  return args;
}

/// Reduces this rank's share of its host's result with the other hosts' shares, in place.
task reduce_across(call& c, const host_map& map, gloo_runtime& gloo, std::span<std::byte> share) {
  const std::size_t count = share.size() / size_of(c.type);
  detail::op_args args = stage_of(c);
  args.in = {share.data(), count, c.type};
  args.out = {share.data(), count, c.type};
  call across(c, map.counterparts, args);
  co_await run_on_gloo(across, gloo);
  if (c.args.opts.op == reduce_op::average)
    kernels::find_fold(c.type, reduce_op::average)(share.data(), {&args.in.data, 1}, count, c.size);
}

}  // namespace

task reduce_by_hosts(call& c, const host_map& map, gloo_runtime& gloo) {
  const detail::op_args args = stage_of(c);
  call within(c, map.neighbours, args);
  const direct::sharing terms{
      .owners = map.fewest,
      .largest = direct::segment_bytes(map.most),
      .after_fold = [&](std::span<std::byte> share) { return reduce_across(c, map, gloo, share); }};
  const task rounds = direct::reduce_in_shares(within, terms);
  co_await rounds;
}

}  // namespace convene::cpu
