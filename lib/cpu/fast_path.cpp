#include "cpu/fast_path.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/direct.hpp"
#include "tensor/kernels.hpp"

namespace convene::cpu {

namespace {

using detail::op_kind;

// For a larger message, the copying costs more than the fast path saves in bookkeeping.
constexpr std::size_t max_message = std::size_t{8} << 10;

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

bool fast_path::start(mesh::context& ctx, const group_facts& group, const detail::op_args& args,
                      const mesh::signature& sig) {
  const op_kind kind = args.kind;
  size_ = sig.count * size_of(sig.element());
  if (kind == op_kind::recv)
    return size_ <= max_message && path_.begin_receive(ctx, sig, args.peer, args.opts.tag, size_);
  if (!is_collective(kind) || group.size == 1 || !has_even_messages(group, sig)) return false;
  if (kind == op_kind::all_to_all) size_ /= static_cast<std::size_t>(group.size);
  if (size_ > std::min(max_message, direct::segment_bytes(group.size))) return false;

  mesh::one_step_collective plan{.sig = sig, .size = size_};
  if (comes_from_root(kind)) plan.sender = args.peer;
  if (goes_to_root(kind)) plan.receiver = args.peer;
  const int rank = ctx.ranks->rank();
  const std::byte* data = kind == op_kind::broadcast ? args.out.data : args.in.data;
  const std::size_t stride = splits_input(kind) && args.reads_input(rank) ? size_ : 0;
  sources_[static_cast<std::size_t>(rank)] = data + static_cast<std::size_t>(rank) * stride;
  return path_.begin_collective(ctx, plan, data, stride);
}

mesh::ring_status fast_path::try_finish(mesh::context& ctx, const detail::op_args& args) {
  const auto status = path_.peek(sources_);
  if (status != mesh::ring_status::all_here) return status;
  if (size_ > 0 && args.uses_output(ctx.ranks->rank())) deliver(*ctx.ranks, args);
  path_.finish(ctx);
  return status;
}

void fast_path::deliver(const mesh::group& ranks, const detail::op_args& args) const {
  auto sources = std::span(sources_).first(static_cast<std::size_t>(ranks.size()));
  if (is_reduction(args.kind)) {
    return kernels::reduce(args.in.type, args.opts.op, ranks.size(), args.out.data, sources,
                           args.out.count);
  }
  if (args.kind == op_kind::recv || comes_from_root(args.kind))
    sources = sources.subspan(static_cast<std::size_t>(args.peer), 1);
  std::byte* place = args.out.data;
  for (const std::byte* source : sources) {
    if (source != place) std::memcpy(place, source, size_);
    place += size_;
  }
}

}  // namespace convene::cpu
