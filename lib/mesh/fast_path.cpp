#include "mesh/fast_path.hpp"

#include <cstring>

namespace convene::mesh {
namespace {

header fast_frame(std::uint64_t id, std::uint64_t sequence, const signature& sig, std::size_t size,
                  frame_type type = frame_type::eager) noexcept {
  return {.length = type == frame_type::eager ? static_cast<std::uint32_t>(size) : 0,
          .type = type,
          .context_id = id,
          .sequence = sequence,
          .sig = sig};
}

}  // namespace

bool fast_path::begin_collective(context& ctx, const one_step_collective& c, const std::byte* data,
                                 std::size_t stride) {
  if (!ctx.is_healthy() || !ctx.unexpected.empty()) return false;
  const group& ranks = *ctx.ranks;
  const int own = ranks.rank();
  for (const int peer : ranks.peers()) {
    protocol::peer_state& p = protocol_.of(peer);
    if (peer != protocol_.rank() && (credit_for(c.size) > p.credit || !p.can_write_now(c.size)))
      return false;
  }
  for (int rank = 0; rank < ranks.size(); ++rank, data += stride) {
    const int peer = ranks.peer_of(rank);
    const bool sends = c.flows(own, rank);
    if (rank == own || (!sends && peer != ranks.next())) continue;
    const header head = fast_frame(ctx.id, ctx.started, c.sig, c.size,
                                   sends ? frame_type::eager : frame_type::check);
    if (sends) protocol_.of(peer).credit -= credit_for(c.size);
    protocol_.of(peer).rings->out.push(&head, {data, head.length});
    protocol_.traffic_.count_sent(head.length);
  }
  protocol_.used_rings_ = true;

  awaited_.clear();
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const int peer = ranks.peer_of(rank);
    const bool receives = c.flows(rank, own);
    if (rank == own || (!receives && peer != ranks.previous())) continue;
    awaited_.push_back({.in = &protocol_.of(peer).rings->in,
                        .rank = rank,
                        .head = fast_frame(ctx.of(peer).id, ctx.started, c.sig, c.size,
                                           receives ? frame_type::eager : frame_type::check)});
  }
  return true;
}

bool fast_path::send(context& ctx, const signature& sig, int rank, std::uint32_t tag,
                     std::span<const std::byte> data) noexcept {
  const int peer = ctx.ranks->peer_of(rank);
  protocol::peer_state& p = protocol_.of(peer);
  if (ctx.broken || ctx.of(peer).left || credit_for(data.size()) > p.credit ||
      !protocol_.write_now(p, fast_frame(ctx.id, tag, sig, data.size()), data.data())) {
    return false;
  }
  p.credit -= credit_for(data.size());
  protocol_.traffic_.count_sent(data.size());
  return true;
}

bool fast_path::begin_receive(context& ctx, const signature& sig, int rank, std::uint32_t tag,
                              std::size_t size) {
  const int peer = ctx.ranks->peer_of(rank);
  protocol::peer_state& p = protocol_.of(peer);
  if (ctx.broken || protocol_.is_absent(ctx, peer) || p.rings == nullptr || size > p.max_payload ||
      (!ctx.tags.empty() && ctx.tags.contains(context::tag_key(peer, tag)))) {
    return false;
  }
  awaited_.clear();
  awaited_.push_back(
      {.in = &p.rings->in, .rank = rank, .head = fast_frame(ctx.of(peer).id, tag, sig, size)});
  return true;
}

ring_status fast_path::peek(std::span<const std::byte*> payloads) const noexcept {
  ring_status result = ring_status::all_here;
  for (const awaited_frame& frame : awaited_) {
    if (!frame.in->has_frame()) {
      result = ring_status::some_missing;
    } else if (std::memcmp(&frame.in->head(), &frame.head, sizeof frame.head) != 0) {
      return ring_status::something_else;
    } else {
      payloads[static_cast<std::size_t>(frame.rank)] = frame.in->payload(frame.head.length);
    }
  }
  return result;
}

void fast_path::finish(context& ctx) {
  const bool collective = !awaited_.front().head.point_to_point();
  if (collective) ctx.skip();
  for (const awaited_frame& frame : awaited_) {
    const int peer = ctx.ranks->peer_of(frame.rank);
    // The slot's cache line arrives while the handler starts the next operation.
    protocol_.of(peer).rings->out.claim_slot();
    frame.in->pop(frame.head.length);
    protocol_.traffic_.bytes_received.add(frame.head.length);
    if (frame.head.uses_credit()) protocol_.of(peer).spent += credit_for(frame.head.length);
    if (collective) ctx.of(peer).started = ctx.started;
    protocol_.return_credit(peer, frame.head);
  }
  protocol_.used_rings_ = true;
}

}  // namespace convene::mesh
