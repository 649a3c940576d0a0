#include "core/failure.hpp"
#include "mesh/protocol.hpp"

namespace convene::mesh {
namespace {

constexpr std::size_t max_reason_bytes = 256;

std::string name_member(const context& ctx, int peer) {
  const int rank = ctx.ranks->rank_of(peer);
  return rank == peer ? fmt::format("rank {}", rank)
                      : fmt::format("rank {} (rank {} of the world)", rank, peer);
}

/// Errors are passed from rank to rank, so this one names the rank that lost the contact.
error lost_contact(const context& ctx, int reporter, int peer, std::string_view why) {
  return error(errc::peer_lost,
               fmt::format("{} has lost contact with {}: {}", name_member(ctx, reporter),
                           name_member(ctx, peer), why),
               {ctx.ranks->rank_of(peer)});
}

}  // namespace

error loss_tracker::absence(const context& ctx, int peer) const {
  const int rank = ctx.ranks->rank_of(peer);
  if (ctx.of(peer).left) {
    const bool is_users_lane = ctx.depth > 0 && ctx.of(peer).opened && !ctx.key.internal;
    const std::string what = is_users_lane ? fmt::format(" lane {}", ctx.key.number) : "";
    return error(errc::closed, fmt::format("{} has left{}", name_member(ctx, peer), what), {rank});
  }
  const loss& l = losses_[peer];
  if (!l.certainly_gone) return lost_contact(ctx, protocol_.rank(), peer, l.why);
  return error(l.code, fmt::format("{} was lost: {}", name_member(ctx, peer), l.why), {rank});
}

error loss_tracker::loss_of(const context& ctx, int peer) const {
  if (ctx.of(peer).left) return {};
  if (protocol_.peers[peer].disconnected) return absence(ctx, peer);
  for (const auto& [reporter, why] : losses_[peer].reports) {
    if (!ctx.of(reporter).left) return lost_contact(ctx, reporter, peer, why);
  }
  return {};
}

void loss_tracker::on_disconnected(int peer, const core::disconnection& end) {
  loss& l = losses_[peer];
  const bool is_exhausted = l.code == errc::limit_exceeded;
  l.why = is_exhausted ? "it ran out of memory" : end.why;
  l.certainly_gone = end.peer_is_gone || is_exhausted;
  // Every rank detects the end of a process for itself, but must be told of a failed link.
  if (!l.certainly_gone && protocol_.contexts.shares_any_with(peer)) {
    suspect(peer);
    for (int other = 0; other < protocol_.size(); ++other) {
      if (other == protocol_.rank()) continue;
      protocol_.peers.send_control(other, frames::unreachable{static_cast<std::uint64_t>(peer)},
                                   std::string_view(l.why).substr(0, max_reason_bytes));
    }
  }
  spread(peer);
}

bool loss_tracker::on(int reporter, frames::unreachable frame, std::string_view why) {
  if (std::cmp_greater_equal(frame.peer, protocol_.size()) || why.size() > max_reason_bytes)
    return false;
  const auto peer = static_cast<int>(frame.peer);
  if (peer == protocol_.rank() || peer == reporter) return false;
  if (protocol_.peers[peer].disconnected) return true;
  if (!losses_[peer].reports.emplace(reporter, why).second) return false;
  spread(peer);
  return true;
}

/// Records a loss of `peer`, and begins the sweep that applies it to every context.
void loss_tracker::spread(int peer) {
  lost_peers_.push_back(peer);
  protocol_.contexts.all().begin_sweep();
  protocol_.sweeps.sweep();
}

void loss_tracker::apply(context& ctx) {
  while (ctx.losses_applied < count()) {
    const int peer = lost_peers_[ctx.losses_applied++];
    const bool is_own_link = protocol_.peers[peer].disconnected;
    if (is_own_link) {
      protocol_.contexts.stop_awaiting(ctx, peer);
      protocol_.offloads.fail_committed(ctx, peer);
    } else if (ctx.health.lost()) {
      continue;
    }
    if (const error cause = ctx.active() ? loss_of(ctx, peer) : error()) {
      ctx.health.lose_member(cause);
      protocol_.failures.fail_collectives(ctx, 0, endless, cause, true);
      protocol_.sweeps.sweep_operations(ctx);
    }
    if (is_own_link) protocol_.shrinks.advance(ctx);
  }
}

}  // namespace convene::mesh
