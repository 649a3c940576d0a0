// The node's handling of links that have ended: its own, and those between two other peers.

#include <algorithm>

#include "core/failure.hpp"
#include "mesh/node.hpp"

namespace convene::mesh {
namespace {

constexpr std::size_t max_reason_bytes = 256;

std::string name_member(const lane& l, int peer) {
  const int rank = l.ranks->rank_of(peer);
  return rank == peer ? fmt::format("rank {}", rank)
                      : fmt::format("rank {} (rank {} of the world)", rank, peer);
}

/// Errors are passed from rank to rank, so this one says whose view it is.
error lost_contact(const lane& l, int witness, int peer, std::string_view why) {
  return error(errc::peer_lost,
               fmt::format("{} has lost contact with {}: {}", name_member(l, witness),
                           name_member(l, peer), why),
               {l.ranks->rank_of(peer)});
}

}  // namespace

/// Why nothing more can be exchanged with `peer`.
error node::absence(const lane& l, int peer) const {
  const int rank = l.ranks->rank_of(peer);
  const peer_state& p = of(peer);
  if (l.of(peer).left) {
    const bool plain = l.depth > 0 && l.of(peer).opened && !l.id.internal;
    const std::string what = plain ? fmt::format(" lane {}", l.id.number) : "";
    return error(errc::closed, fmt::format("{} has left{}", name_member(l, peer), what), {rank});
  }
  if (!p.has_ended) return lost_contact(l, rank_, peer, p.why_gone);
  return error(p.loss, fmt::format("{} was lost: {}", name_member(l, peer), p.why_gone), {rank});
}

/// Empty unless this rank, or another member of `l`, has lost `peer`.
error node::loss_of(const lane& l, int peer) const {
  if (l.of(peer).left) return {};
  if (of(peer).gone) return absence(l, peer);
  for (const auto& [witness, why] : of(peer).lost_by) {
    if (!l.of(witness).left) return lost_contact(l, witness, peer, why);
  }
  return {};
}

void node::stalled(int peer) noexcept { suspects_.set(static_cast<std::size_t>(peer)); }

void node::disconnected(int peer, const core::disconnection& end) {
  peer_state& p = of(peer);
  if (std::exchange(p.gone, true)) return;
  const bool is_exhausted = p.loss == errc::limit_exceeded;
  p.why_gone = is_exhausted ? "it ran out of memory" : end.why;
  p.has_ended = end.peer_is_gone || is_exhausted;
  p.out.drop_into(dropped_);
  // Those from a peer that had left are still to hear why, but its memory goes with the link.
  for (auto it = borrowing_.begin(); it != borrowing_.end();) {
    transfer& t = *it++;
    if (t.peer != peer) continue;
    unlink<in_queue>(t);
    t.state = transfer::phase::granted;
  }
  // Every rank sees the end of a process for itself.
  if (!p.has_ended && !p.lanes.empty()) report_unreachable(peer);
  spread_loss(peer);
}

void node::report_unreachable(int peer) {
  stalled(peer);
  const std::string_view why = std::string_view(of(peer).why_gone).substr(0, max_reason_bytes);
  for (int other = 0; other < size(); ++other) {
    if (other == rank_) continue;
    notify(other, {.type = frame_type::unreachable, .number = static_cast<std::uint64_t>(peer)},
           why);
  }
}

bool node::on_unreachable(int witness, const header& head, const std::byte* payload) {
  if (std::cmp_greater_equal(head.number, size()) || head.length > max_reason_bytes) return false;
  const auto peer = static_cast<int>(head.number);
  if (peer == rank_ || peer == witness) return false;
  peer_state& p = of(peer);
  if (p.gone) return true;
  const std::string_view why(reinterpret_cast<const char*>(payload), head.length);
  if (!p.lost_by.emplace(witness, why).second) return false;
  spread_loss(peer);
  return true;
}

void node::spread_loss(int peer) {
  lost_peers_.push_back(peer);
  lanes_.begin_sweep();
  sweep();
}

void node::hear_of_losses(lane& l) {
  while (l.losses_heard < lost_peers_.size()) {
    const int peer = lost_peers_[l.losses_heard++];
    if (of(peer).gone) {
      stop_awaiting(l, peer);
      fail_committed(l, peer);
    } else if (l.lost) {
      continue;
    }
    if (const error cause = l.active() ? loss_of(l, peer) : error()) {
      if (!l.lost) l.lost = cause;
      fail_collectives(l, 0, lane::endless, cause, true);
      sweep_operations(l);
    }
    if (of(peer).gone) advance_shrink(l);
  }
}

}  // namespace convene::mesh
