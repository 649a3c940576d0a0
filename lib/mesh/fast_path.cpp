#include "mesh/fast_path.hpp"

#include <cstring>

namespace convene::mesh {
namespace {

header fast_frame(std::uint64_t id, std::uint64_t sequence, const signature& sig, std::size_t size,
                  frame_type type = frame_type::eager) noexcept {
  return {type, envelope{.context_id = id, .sequence = sequence, .sig = sig},
          type == frame_type::eager ? size : 0};
}

}  // namespace

bool fast_path::begin_collective(context& ctx, const one_step_collective& c, const std::byte* data,
                                 std::size_t stride) {
  if (ctx.health.failure() || ctx.health.member_left() || ctx.prefailed.size() > 0 ||
      !ctx.unexpected.empty()) {
    return false;
  }
  const group& ranks = *ctx.ranks;
  const int own = ranks.rank();
  for (const int peer : ranks.peers()) {
    peer_state& p = peers_[peer];
    if (peer != peers_.rank() && (!p.credit.covers(c.size) || !p.can_write_now(c.size)))
      return false;
  }
  for (int rank = 0; rank < ranks.size(); ++rank, data += stride) {
    const int peer = ranks.peer_of(rank);
    const bool sends = c.flows(own, rank);
    if (rank == own || (!sends && peer != ranks.next())) continue;
    const header head = fast_frame(ctx.id, ctx.collectives.started(), c.sig, c.size,
                                   sends ? frame_type::eager : frame_type::check);
    if (sends) peers_[peer].credit.spend(c.size);
    peers_[peer].rings->out.push(&head, {data, head.length});
    peers_.totals.count_sent(head.length);
  }
  peers_.note_ring_use();

  awaited_.clear();
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const int peer = ranks.peer_of(rank);
    const bool receives = c.flows(rank, own);
    if (rank == own || (!receives && peer != ranks.previous())) continue;
    awaited_.push_back(
        {.in = &peers_[peer].rings->in,
         .rank = rank,
         .head = fast_frame(ctx.of(peer).id, ctx.collectives.started(), c.sig, c.size,
                            receives ? frame_type::eager : frame_type::check)});
  }
  return true;
}

bool fast_path::send(context& ctx, const signature& sig, int rank, std::uint32_t tag,
                     std::span<const std::byte> data) noexcept {
  const int peer = ctx.ranks->peer_of(rank);
  peer_state& p = peers_[peer];
  if (ctx.health.broken() || ctx.of(peer).left || !p.credit.covers(data.size()) ||
      !peers_.write_now(p, fast_frame(ctx.id, tag, sig, data.size()), data.data())) {
    return false;
  }
  p.credit.spend(data.size());
  peers_.totals.count_sent(data.size());
  return true;
}

bool fast_path::begin_receive(context& ctx, const signature& sig, int rank, std::uint32_t tag,
                              std::size_t size) {
  const int peer = ctx.ranks->peer_of(rank);
  peer_state& p = peers_[peer];
  if (ctx.health.broken() || peers_.is_absent(ctx, peer) || p.rings == nullptr ||
      size > p.max_payload ||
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
  const bool collective = !awaited_.front().head.fields.point_to_point();
  if (collective) ctx.collectives.add(nullptr);
  for (const awaited_frame& frame : awaited_) {
    const int peer = ctx.ranks->peer_of(frame.rank);
    // Prefetch the next slot to write, which arrives while the handler starts the next operation.
    peers_[peer].rings->out.claim_slot();
    frame.in->pop(frame.head.length);
    peers_.totals.bytes_received.add(frame.head.length);
    peers_[peer].credit.charge_peer(frame.head);
    if (collective) ctx.of(peer).started = ctx.collectives.started();
    peers_.return_credit(peer, frame.head);
  }
  peers_.note_ring_use();
}

}  // namespace convene::mesh
