#include "cpu/routes.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/failure.hpp"

namespace convene::cpu {
namespace {

using detail::op_kind;

// A copy of up to this size takes less time than yielding to let the queued sends go first.
constexpr std::size_t short_copy = std::size_t{4} << 10;

/// Hands out a buffer's pieces in rank order: equal ones, or as many elements as `counts` says.
template <class Byte>
class splitter {
 public:
  splitter(const call& c, const detail::buffer<Byte>& whole, const std::vector<std::size_t>& counts)
      : next_(whole.data),
        counts_(counts),
        element_(size_of(c.type)),
        equal_(counts.empty() ? whole.count / static_cast<std::size_t>(c.size) : 0) {}

  /// Must be called once for each rank, in order.
  std::span<Byte> piece(std::size_t rank) noexcept {
    const std::size_t bytes = (counts_.empty() ? equal_ : counts_[rank]) * element_;
    return {std::exchange(next_, next_ + bytes), bytes};
  }

 private:
  Byte* next_;
  const std::vector<std::size_t>& counts_;
  std::size_t element_;
  std::size_t equal_;
};

task copy_in_slices(call& c, std::byte* to, std::span<const std::byte> from) {
  for (std::size_t offset = 0; offset < from.size(); offset += slice_bytes) {
    co_await c.yield();
    const auto slice = from.subspan(offset, std::min(slice_bytes, from.size() - offset));
    if (c.bypass_cache()) {
      kernels::copy(to + offset, slice, true);
    } else {
      std::memcpy(to + offset, slice.data(), slice.size());
    }
  }
}

}  // namespace

routes::routes(call& c) : pooled_array(c.pool, static_cast<std::size_t>(c.size)) {
  const detail::op_args& args = c.args;
  const std::span in(args.in.data, args.in.bytes());
  const std::span out(args.out.data, args.out.bytes());
  splitter ins(c, args.in, args.extras->send_counts);
  splitter outs(c, args.out, args.extras->recv_counts);
  const bool is_root = c.rank == args.peer;

  for (std::size_t peer = 0; peer < size(); ++peer) {
    route& r = (*this)[peer];
    const bool to_root = std::cmp_equal(peer, args.peer);
    switch (args.kind) {
      case op_kind::broadcast:
        if (is_root) r.send = out;
        if (to_root) r.receive = out;
        break;
      case op_kind::gather:
        if (to_root) r.send = in;
        if (is_root) r.receive = outs.piece(peer);
        break;
      case op_kind::scatter:
        if (is_root) r.send = ins.piece(peer);
        if (to_root) r.receive = out;
        break;
      case op_kind::all_gather:
      case op_kind::all_gather_v:
        r = {.send = in, .receive = outs.piece(peer)};
        break;
      case op_kind::all_to_all:
      case op_kind::all_to_all_v:
      case op_kind::barrier:     // An all-to-all of empty pieces.
      case op_kind::all_reduce:  // A reduction comes here only with one rank, when it is a copy.
      case op_kind::reduce:
      case op_kind::reduce_scatter:
        r = {.send = ins.piece(peer), .receive = outs.piece(peer)};
        break;
      default:
        core::raise(errc::unsupported, "{} has no routes", to_string(args.kind));
    }
  }
}

task copy_own(call& c, const routes& all) {
  const auto& [from, to] = all.of(c.rank);
  if (!from || !to || to->data() == from->data() || from->empty()) return {};
  if (from->size() > short_copy) return copy_in_slices(c, to->data(), *from);
  std::memcpy(to->data(), from->data(), from->size());
  return {};
}

}  // namespace convene::cpu
