// The node's shortest path: a collective that is one short message to every peer and one from each,
// read where they lie in the rings. The frames are the ordinary ones, so a peer cannot tell.

#include <cstring>

#include "link/ring.hpp"
#include "mesh/node.hpp"

namespace convene::mesh {
namespace {

header next_message(const lane& l, const signature& sig, std::size_t size) noexcept {
  return {.length = static_cast<std::uint32_t>(size),
          .type = frame_type::message,
          .lane = l.name,
          .sequence = l.started,
          .sig = sig};
}

}  // namespace

bool node::send_ahead(lane& l, const signature& sig, const std::byte* data, std::size_t size,
                      std::size_t stride) noexcept {
  if (!l.untroubled() || !l.early.empty()) return false;
  for (const int peer : l.ranks->peers()) {
    peer_state& p = of(peer);
    if (peer != rank_ && (charge_for(size) > p.credit || !p.can_write_now(size))) return false;
  }
  const header head = next_message(l, sig, size);
  for (const int peer : l.ranks->peers()) {
    if (peer != rank_) {
      of(peer).credit -= charge_for(size);
      of(peer).rings->out.push(&head, {data, size});
    }
    data += stride;
  }
  used_rings_ = true;
  return true;
}

node::outlook node::look_ahead(const lane& l, const signature& sig, std::size_t size,
                               std::span<const std::byte*> payloads) const noexcept {
  header expected = next_message(l, sig, size);
  outlook result = outlook::all_here;
  const std::vector<int>& peers = l.ranks->peers();
  for (std::size_t rank = 0; rank < peers.size(); ++rank) {
    if (peers[rank] == rank_) continue;
    const link::ring_reader& in = of(peers[rank]).rings->in;
    expected.lane = l.of(peers[rank]).name;
    if (!in.has_frame()) {
      result = outlook::some_missing;
    } else if (std::memcmp(&in.head(), &expected, sizeof expected) != 0) {
      return outlook::something_else;
    } else {
      payloads[rank] = in.payload(size);
    }
  }
  return result;
}

void node::finish_ahead(lane& l, std::size_t size) {
  const header head = next_message(l, {}, size);
  l.skip();
  for (const int peer : l.ranks->peers()) {
    if (peer == rank_) continue;
    of(peer).rings->in.pop(size);
    of(peer).spent += charge_for(size);
    l.of(peer).started = l.started;
    free_budget(peer, head);
  }
  used_rings_ = true;
}

}  // namespace convene::mesh
