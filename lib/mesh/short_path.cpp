#include "mesh/short_path.hpp"

#include <cstring>

namespace convene::mesh {
namespace {

header short_frame(std::uint64_t name, std::uint64_t sequence, const signature& sig,
                   std::size_t size, frame_type type = frame_type::message) noexcept {
  return {.length = type == frame_type::message ? static_cast<std::uint32_t>(size) : 0,
          .type = type,
          .lane = name,
          .sequence = sequence,
          .sig = sig};
}

}  // namespace

bool short_path::begin_collective(lane& l, const short_collective& c, const std::byte* data,
                                  std::size_t stride) {
  if (!l.untroubled() || !l.early.empty()) return false;
  const group& ranks = *l.ranks;
  const int own = ranks.rank();
  for (const int peer : ranks.peers()) {
    node::peer_state& p = node_.of(peer);
    if (peer != node_.rank() && (charge_for(c.size) > p.credit || !p.can_write_now(c.size)))
      return false;
  }
  for (int rank = 0; rank < ranks.size(); ++rank, data += stride) {
    const int peer = ranks.peer_of(rank);
    const bool gives = c.flows(own, rank);
    if (rank == own || (!gives && peer != ranks.next())) continue;
    const header head = short_frame(l.name, l.started, c.sig, c.size,
                                    gives ? frame_type::message : frame_type::check);
    if (gives) node_.of(peer).credit -= charge_for(c.size);
    node_.of(peer).rings->out.push(&head, {data, head.length});
    node_.traffic_.count_sent(head.length);
  }
  node_.used_rings_ = true;

  awaited_.clear();
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const int peer = ranks.peer_of(rank);
    const bool takes = c.flows(rank, own);
    if (rank == own || (!takes && peer != ranks.previous())) continue;
    awaited_.push_back({.in = &node_.of(peer).rings->in,
                        .rank = rank,
                        .head = short_frame(l.of(peer).name, l.started, c.sig, c.size,
                                            takes ? frame_type::message : frame_type::check)});
  }
  return true;
}

bool short_path::send(lane& l, const signature& sig, int rank, std::uint32_t tag,
                      std::span<const std::byte> data) noexcept {
  const int peer = l.ranks->peer_of(rank);
  node::peer_state& p = node_.of(peer);
  if (l.broken || l.of(peer).left || charge_for(data.size()) > p.credit ||
      !node_.write_now(p, short_frame(l.name, tag, sig, data.size()), data.data())) {
    return false;
  }
  p.credit -= charge_for(data.size());
  node_.traffic_.count_sent(data.size());
  return true;
}

bool short_path::begin_receive(lane& l, const signature& sig, int rank, std::uint32_t tag,
                               std::size_t size) {
  const int peer = l.ranks->peer_of(rank);
  node::peer_state& p = node_.of(peer);
  if (l.broken || node_.is_absent(l, peer) || p.rings == nullptr || size > p.max_payload ||
      (!l.tags.empty() && l.tags.contains(lane::tag_key(peer, tag)))) {
    return false;
  }
  awaited_.clear();
  awaited_.push_back(
      {.in = &p.rings->in, .rank = rank, .head = short_frame(l.of(peer).name, tag, sig, size)});
  return true;
}

outlook short_path::look(std::span<const std::byte*> payloads) const noexcept {
  outlook result = outlook::all_here;
  for (const awaited_frame& frame : awaited_) {
    if (!frame.in->has_frame()) {
      result = outlook::some_missing;
    } else if (std::memcmp(&frame.in->head(), &frame.head, sizeof frame.head) != 0) {
      return outlook::something_else;
    } else {
      payloads[static_cast<std::size_t>(frame.rank)] = frame.in->payload(frame.head.length);
    }
  }
  return result;
}

void short_path::finish(lane& l) {
  const bool collective = !awaited_.front().head.point_to_point();
  if (collective) l.skip();
  for (const awaited_frame& frame : awaited_) {
    const int peer = l.ranks->peer_of(frame.rank);
    node_.of(peer)
        .rings->out.claim_slot();  // It arrives while the handler starts the next operation.
    frame.in->pop(frame.head.length);
    node_.traffic_.bytes_received.add(frame.head.length);
    if (frame.head.is_charged()) node_.of(peer).spent += charge_for(frame.head.length);
    if (collective) l.of(peer).started = l.started;
    node_.free_budget(peer, frame.head);
  }
  node_.used_rings_ = true;
}

}  // namespace convene::mesh
