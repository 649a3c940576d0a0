// Links that have ended: this rank's own, and those between two other peers.

#include <algorithm>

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

/// Errors are passed from rank to rank, so this one says whose view it is.
error lost_contact(const context& ctx, int reporter, int peer, std::string_view why) {
  return error(errc::peer_lost,
               fmt::format("{} has lost contact with {}: {}", name_member(ctx, reporter),
                           name_member(ctx, peer), why),
               {ctx.ranks->rank_of(peer)});
}

}  // namespace

/// Why nothing more can be exchanged with `peer`.
error protocol::absence(const context& ctx, int peer) const {
  const int rank = ctx.ranks->rank_of(peer);
  const peer_state& p = of(peer);
  if (ctx.of(peer).left) {
    const bool is_users_lane = ctx.depth > 0 && ctx.of(peer).opened && !ctx.key.internal;
    const std::string what = is_users_lane ? fmt::format(" lane {}", ctx.key.number) : "";
    return error(errc::closed, fmt::format("{} has left{}", name_member(ctx, peer), what), {rank});
  }
  if (!p.certainly_gone) return lost_contact(ctx, rank_, peer, p.why_disconnected);
  return error(p.loss, fmt::format("{} was lost: {}", name_member(ctx, peer), p.why_disconnected),
               {rank});
}

/// Empty unless this rank, or another member of `ctx`, has lost `peer`.
error protocol::loss_of(const context& ctx, int peer) const {
  if (ctx.of(peer).left) return {};
  if (of(peer).disconnected) return absence(ctx, peer);
  for (const auto& [reporter, why] : of(peer).lost_by) {
    if (!ctx.of(reporter).left) return lost_contact(ctx, reporter, peer, why);
  }
  return {};
}

void protocol::stalled(int peer) noexcept { suspects_.set(static_cast<std::size_t>(peer)); }

void protocol::disconnected(int peer, const core::disconnection& end) {
  peer_state& p = of(peer);
  if (std::exchange(p.disconnected, true)) return;
  const bool is_exhausted = p.loss == errc::limit_exceeded;
  p.why_disconnected = is_exhausted ? "it ran out of memory" : end.why;
  p.certainly_gone = end.peer_is_gone || is_exhausted;
  p.out.drop_into(dropped_);
  // The peer's memory goes with the link. If it had left, these receives still await their error.
  for (auto it = remote_reads_.begin(); it != remote_reads_.end();) {
    request& req = *it++;
    if (req.peer != peer) continue;
    unlink<in_queue>(req);
    req.state = request::phase::cts_sent;
  }
  // Every rank sees the end of a process for itself.
  if (!p.certainly_gone && !p.contexts.empty()) report_unreachable(peer);
  spread_loss(peer);
}

void protocol::report_unreachable(int peer) {
  stalled(peer);
  const std::string_view why =
      std::string_view(of(peer).why_disconnected).substr(0, max_reason_bytes);
  for (int other = 0; other < size(); ++other) {
    if (other == rank_) continue;
    send_control(
        other, {.type = frame_type::unreachable, .number = static_cast<std::uint64_t>(peer)}, why);
  }
}

bool protocol::on_unreachable(int reporter, const header& head, const std::byte* payload) {
  if (std::cmp_greater_equal(head.number, size()) || head.length > max_reason_bytes) return false;
  const auto peer = static_cast<int>(head.number);
  if (peer == rank_ || peer == reporter) return false;
  peer_state& p = of(peer);
  if (p.disconnected) return true;
  const std::string_view why(reinterpret_cast<const char*>(payload), head.length);
  if (!p.lost_by.emplace(reporter, why).second) return false;
  spread_loss(peer);
  return true;
}

void protocol::spread_loss(int peer) {
  lost_peers_.push_back(peer);
  contexts_.begin_sweep();
  sweep();
}

void protocol::apply_losses(context& ctx) {
  while (ctx.losses_applied < lost_peers_.size()) {
    const int peer = lost_peers_[ctx.losses_applied++];
    if (of(peer).disconnected) {
      stop_awaiting(ctx, peer);
      fail_committed(ctx, peer);
    } else if (ctx.lost) {
      continue;
    }
    if (const error cause = ctx.active() ? loss_of(ctx, peer) : error()) {
      if (!ctx.lost) ctx.lost = cause;
      fail_collectives(ctx, 0, context::endless, cause, true);
      sweep_operations(ctx);
    }
    if (of(peer).disconnected) advance_shrink(ctx);
  }
}

}  // namespace convene::mesh
