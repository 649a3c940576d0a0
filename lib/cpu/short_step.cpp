#include "cpu/short_step.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/direct.hpp"
#include "tensor/kernels.hpp"

namespace convene::cpu {

namespace {

using detail::op_kind;

// Past this, the copying costs more than the bookkeeping saved.
constexpr std::size_t max_message = std::size_t{8} << 10;

}  // namespace

bool short_step::start(mesh::lane& l, const detail::request& args, const mesh::signature& sig,
                       algorithm chosen) {
  const op_kind kind = args.kind;
  const int ranks = l.ranks->size();
  const bool folds =
      chosen == algorithm::reduce_at_receivers && kind != op_kind::reduce && sig.count > 0;
  const bool moves =
      chosen == algorithm::exchange && ranks > 1 &&
      (kind == op_kind::all_gather || kind == op_kind::all_to_all || kind == op_kind::barrier);
  if (!folds && !moves) return false;

  size_ = kind == op_kind::reduce_scatter ? args.out.bytes() : args.in.bytes();
  if (kind == op_kind::all_to_all) size_ /= static_cast<std::size_t>(ranks);
  if (size_ > std::min(max_message, direct::segment_bytes(ranks))) return false;
  const std::size_t stride =
      kind == op_kind::reduce_scatter || kind == op_kind::all_to_all ? size_ : 0;
  const auto rank = static_cast<std::size_t>(l.ranks->rank());
  sources_.resize(static_cast<std::size_t>(ranks));
  sources_[rank] = args.in.data + rank * stride;
  sig_ = sig;
  return node_.send_ahead(l, sig, args.in.data, size_, stride);
}

mesh::node::outlook short_step::try_finish(mesh::lane& l, const detail::request& args) {
  const auto outlook = node_.look_ahead(l, sig_, size_, sources_);
  if (outlook != mesh::node::outlook::all_here) return outlook;
  if (is_reduction(args.kind)) {
    kernels::find_fold(args.in.type, args.opts.op)(
        args.out.data, sources_, sig_.count, kernels::divisor_of(args.opts.op, l.ranks->size()));
  } else if (size_ > 0) {
    std::byte* place = args.out.data;
    for (const std::byte* source : sources_) {
      if (source != place) std::memcpy(place, source, size_);
      place += size_;
    }
  }
  node_.finish_ahead(l, size_);
  return outlook;
}

}  // namespace convene::cpu
