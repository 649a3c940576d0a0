#include "cpu/one_step.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/algorithm.hpp"
#include "cpu/direct.hpp"
#include "tensor/kernels.hpp"

namespace convene::cpu {
namespace {

using detail::op_kind;

constexpr bool comes_from_root(op_kind kind) noexcept {
  return kind == op_kind::broadcast || kind == op_kind::scatter;
}

constexpr bool goes_to_root(op_kind kind) noexcept {
  return kind == op_kind::reduce || kind == op_kind::gather;
}

/// Whether the collective takes one step, in which all messages have the same size.
bool has_even_messages(const group_facts& group, const mesh::signature& sig) noexcept {
  if (sig.kind == op_kind::all_gather_v || sig.kind == op_kind::all_to_all_v ||
      sig.kind == op_kind::split) {
    return false;
  }
  const algorithm chosen = choose(group, sig);
  return chosen == algorithm::exchange ||
         (chosen == algorithm::reduce_at_receivers && sig.count > 0);
}

}  // namespace

bool one_step::plan(const group_facts& group, const detail::op_args& args,
                    const mesh::signature& sig, int rank) noexcept {
  const op_kind kind = args.kind;
  std::size_t size = sig.count * size_of(sig.element());
  if (kind == op_kind::all_to_all) size /= static_cast<std::size_t>(group.size);
  if (group.size == 1 || size > std::min(max_one_step_message, direct::segment_bytes(group.size)) ||
      !has_even_messages(group, sig)) {
    return false;
  }
  collective = {.sig = sig,
                .size = size,
                .sender = comes_from_root(kind) ? args.peer : mesh::one_step_collective::all,
                .receiver = goes_to_root(kind) ? args.peer : mesh::one_step_collective::all,
                .data = kind == op_kind::broadcast ? args.out.data : args.in.data,
                .stride = splits_input(kind) && args.reads_input(rank) ? size : 0};
  args_ = &args;
  rank_ = rank;
  return true;
}

void one_step::consume(std::span<const std::byte*> payloads) {
  const detail::op_args& args = *args_;
  if (collective.size == 0 || !args.uses_output(rank_)) return;
  const auto own = static_cast<std::size_t>(rank_);
  payloads[own] = collective.data + own * collective.stride;
  if (is_reduction(args.kind)) {
    return kernels::reduce(args.in.type, args.opts.op, static_cast<int>(payloads.size()),
                           args.out.data, payloads, args.out.count);
  }
  if (comes_from_root(args.kind))
    payloads = payloads.subspan(static_cast<std::size_t>(args.peer), 1);
  std::byte* place = args.out.data;
  for (const std::byte* source : payloads) {
    if (source != place) std::memcpy(place, source, collective.size);
    place += collective.size;
  }
}

}  // namespace convene::cpu
