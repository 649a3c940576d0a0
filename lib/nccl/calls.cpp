// Translates each operation into NCCL's calls. Data that is not reduced moves as bytes.

#include "nccl/calls.hpp"

#include "backend/device_backend.hpp"

namespace convene::nccl {
namespace {

constexpr int as_bytes = code_of(dtype::uint8);

class caller {
 public:
  caller(const api& nccl, handle raw, cuda_stream stream, const backend::operation& op)
      : nccl_(nccl),
        comm_(raw),
        stream_(stream),
        op_(op),
        in_(static_cast<const std::byte*>(op.in.data())),
        out_(static_cast<std::byte*>(op.out.data())) {}

  result run() {
    using enum operation_kind;
    const std::size_t in_bytes = op_.in.size_bytes();
    const std::size_t out_bytes = op_.out.size_bytes();
    switch (op_.kind) {
      case all_reduce:
      case reduce:
      case reduce_scatter:
        return run_reduction();
      case all_gather:
        return nccl_.all_gather(in_, out_, in_bytes, as_bytes, comm_, stream_);
      case broadcast:
        // The root's broadcast is in place, which writes nothing.
        broadcast_from(op_.peer, op_.peer == op_.rank ? const_cast<std::byte*>(in_) : out_,
                       in_bytes + out_bytes);
        break;
      case all_gather_v:
        for (int root = 0; root < op_.size; ++root) {
          const std::size_t piece = counted(op_.recv_counts, root);
          broadcast_from(root, std::exchange(out_, out_ + piece), piece);
        }
        break;
      default:
        exchange_pieces();
    }
    return first_error_;
  }

 private:
  result run_reduction() const {
    // Before 2.29.7, NCCL's average over one rank leaves the last elements unwritten.
    const bool is_copy = op_.size == 1 && op_.opts.op == reduce_op::average;
    const auto way = reduction_for(op_.in.dtype(), is_copy ? reduce_op::sum : op_.opts.op);
    if (!way) return invalid_argument;  // The checks of an operation or a turn have refused it.
    const auto [type, op, parts] = *way;
    if (op_.kind == operation_kind::reduce_scatter)
      return nccl_.reduce_scatter(in_, out_, op_.out.size() * parts, type, op, comm_, stream_);
    const std::size_t count = op_.in.size() * parts;
    if (op_.kind == operation_kind::reduce)
      return nccl_.reduce(in_, out_, count, type, op, op_.peer, comm_, stream_);
    return nccl_.all_reduce(in_, out_, count, type, op, comm_, stream_);
  }

  std::size_t counted(std::span<const std::size_t> counts, int rank) const noexcept {
    return counts[static_cast<std::size_t>(rank)] * size_of(op_.in.dtype());
  }

  void record(result code) noexcept {
    if (!is_error(first_error_)) first_error_ = code;
  }

  void broadcast_from(int root, std::byte* to, std::size_t bytes) {
    if (bytes == 0) return;
    record(nccl_.broadcast(root == op_.rank ? in_ : to, to, bytes, as_bytes, root, comm_, stream_));
  }

  /// How many of a buffer's `whole` bytes are for `peer`, or from it. A buffer with no `counts` is
  /// either `divided` equally, or all for the root or the other end.
  std::size_t piece(std::size_t whole, bool divided, std::span<const std::size_t> counts,
                    int peer) const noexcept {
    if (!counts.empty()) return counted(counts, peer);
    if (divided) return whole / static_cast<std::size_t>(op_.size);
    return peer == op_.peer ? whole : 0;
  }

  /// Does `gather`, `scatter`, both kinds of `all_to_all`, `send` and `recv` point to point.
  void exchange_pieces() {
    using enum operation_kind;
    const bool divides_in = op_.kind == scatter || op_.kind == all_to_all;
    const bool divides_out = op_.kind == gather || op_.kind == all_to_all;
    const bool paired = op_.kind == send || op_.kind == recv;
    for (int peer = paired ? op_.peer : 0; peer < op_.size; ++peer) {
      const std::size_t sent = piece(op_.in.size_bytes(), divides_in, op_.send_counts, peer);
      const std::size_t taken = piece(op_.out.size_bytes(), divides_out, op_.recv_counts, peer);
      const bool in_place = peer == op_.rank && in_ == out_;
      if (sent > 0 && !in_place) record(nccl_.send(in_, sent, as_bytes, peer, comm_, stream_));
      if (taken > 0 && !in_place) record(nccl_.recv(out_, taken, as_bytes, peer, comm_, stream_));
      if (paired) return;
      in_ += sent;
      out_ += taken;
    }
  }

  const api& nccl_;
  handle comm_;
  cuda_stream stream_;
  const backend::operation& op_;
  const std::byte* in_;
  std::byte* out_;
  result first_error_ = success;
};

}  // namespace

result make_calls(const api& nccl, handle raw, cuda_stream stream, const backend::operation& op) {
  return caller(nccl, raw, stream, op).run();
}

result make_calls(const api& nccl, handle raw, cuda_stream stream,
                  std::span<const batch::entry> transfers) {
  result code = success;
  for (const batch::entry& each : transfers) {
    const std::size_t bytes = each.count * size_of(each.type);
    if (bytes == 0 || is_error(code)) continue;
    code = each.is_send ? nccl.send(each.data, bytes, as_bytes, each.peer, raw, stream)
                        : nccl.recv(each.data, bytes, as_bytes, each.peer, raw, stream);
  }
  return code;
}

result make_calls(const api& nccl, handle raw, cuda_stream stream, const backend::operation& op,
                  const backends::preparation& prepared) {
  if (op.kind == operation_kind::barrier) return make_calls(nccl, raw, stream, prepared.transfers);
  const auto& pieces = prepared.pieces;
  if (pieces.empty()) return caller(nccl, raw, stream, op).run();
  backend::operation part = op;
  result code = success;
  for (auto it = pieces.begin(); it != pieces.end() && !is_error(code); ++it) {
    if (!op.in.empty()) part.in = {it->in, op.in.dtype(), shape(it->count)};
    if (!op.out.empty()) part.out = {it->out, op.out.dtype(), shape(it->count)};
    code = caller(nccl, raw, stream, part).run();
  }
  return code;
}

}  // namespace convene::nccl
