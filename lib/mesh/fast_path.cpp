#include "mesh/fast_path.hpp"

#include <cstring>

namespace convene::mesh {

bool fast_path::begin_collective(context& ctx, const one_step_collective& c) {
  if (ctx.prefailed.size() > 0 || !ctx.unexpected.empty() ||
      !send_one_step(peers_, ctx, ctx.collectives.started(), c)) {
    return false;
  }
  const group& ranks = *ctx.ranks;
  const int own = ranks.rank();
  awaited_ = {};
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const int peer = ranks.peer_of(rank);
    const bool receives = c.flows(rank, own);
    if (rank == own || (!receives && peer != ranks.previous())) continue;
    await(ctx, rank, receives ? frame_type::eager : frame_type::check, ctx.collectives.started(),
          c.sig, receives ? c.size : 0);
  }
  return true;
}

bool fast_path::send(context& ctx, const signature& sig, int rank, std::uint32_t tag,
                     std::span<const std::byte> data) noexcept {
  const int peer = ctx.ranks->peer_of(rank);
  peer_state& p = peers_[peer];
  if (ctx.health.broken() || ctx.of(peer).left || !p.credit.covers(data.size()) ||
      !peers_.write_now(p, {frame_type::eager, {ctx.id, tag, 0, sig}, data.size()}, data.data())) {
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
  awaited_ = {};
  await(ctx, rank, frame_type::eager, tag, sig, size);
  return true;
}

void fast_path::await(const context& ctx, int rank, frame_type type, std::uint64_t sequence,
                      const signature& sig, std::size_t length) noexcept {
  awaited_ = std::span(frames_).first(awaited_.size() + 1);
  awaited_frame& frame = awaited_.back();
  const int peer = ctx.ranks->peer_of(rank);
  frame.in = &peers_[peer].rings->in;
  frame.rank = rank;
  frame.head.length = static_cast<std::uint32_t>(length);
  frame.head.type = type;
  frame.head.fields.context_id = ctx.of(peer).id;
  frame.head.fields.sequence = sequence;
  frame.head.fields.sig = sig;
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
