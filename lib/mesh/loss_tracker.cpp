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

/// Errors are passed from rank to rank, so this one names the rank that lost the contact.
error lost_contact(const context& ctx, int reporter, int peer, std::string_view why) {
  return error(errc::peer_lost,
               fmt::format("{} has lost contact with {}: {}", name_member(ctx, reporter),
                           name_member(ctx, peer), why),
               {ctx.ranks->rank_of(peer)});
}

error reported_death(const context& ctx, int reporter, int peer) {
  return error(errc::peer_lost,
               fmt::format("{} was lost: {} said so as it closed its links", name_member(ctx, peer),
                           name_member(ctx, reporter)),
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

error loss_tracker::absence(const operation& op, int peer) const {
  return op.point_to_point() ? absence(*op.ctx, peer) : first_loss(*op.ctx);
}

error loss_tracker::absence_of_all(const context& ctx) const {
  int last = any_peer;
  for (const int peer : ctx.ranks->peers()) {
    if (peer == protocol_.rank()) continue;
    if (!protocol_.peers.is_absent(ctx, peer)) return {};
    if (last == any_peer || !ctx.of(peer).left) last = peer;
  }
  return last == any_peer ? error() : absence(ctx, last);
}

error loss_tracker::first_loss(const context& ctx) const {
  for (const int peer : lost_peers_) {
    if (error cause = loss_of(ctx, peer)) return cause;
  }
  return {};
}

/// Returns an empty error unless `peer` is a member that has been lost.
error loss_tracker::loss_of(const context& ctx, int peer) const {
  if (ctx.of(peer).left) return {};
  if (protocol_.peers[peer].disconnected) return absence(ctx, peer);
  for (const auto& [reporter, said] : losses_[peer].reports) {
    if (ctx.of(reporter).left) continue;
    return said.is_death ? reported_death(ctx, reporter, peer)
                         : lost_contact(ctx, reporter, peer, said.why);
  }
  return {};
}

bool loss_tracker::learn_of_death(std::int64_t peer) {
  if (peer < 0 || peer >= protocol_.size() || peer == protocol_.rank()) return false;
  const auto dead = static_cast<int>(peer);
  if (!std::exchange(losses_[dead].is_in_deaths, true)) deaths_.push_back(dead);
  return true;
}

std::optional<std::size_t> loss_tracker::find_death_in(const context& ctx) const noexcept {
  for (std::size_t index = 0; index < deaths_.size(); ++index) {
    const int peer = deaths_[index];
    if (ctx.ranks->rank_of(peer) >= 0 && !ctx.of(peer).left) return index;
  }
  return std::nullopt;
}

int loss_tracker::first_death_in(const context& ctx) const noexcept {
  const std::optional<std::size_t> index = find_death_in(ctx);
  return index ? deaths_[*index] : core::no_peer;
}

/// The latest death wins, since a group that was shrunk may be left after the one that replaced it.
void loss_tracker::on_leaving(const context& ctx) noexcept {
  cause_of_leaving_ = std::max(cause_of_leaving_, find_death_in(ctx));
}

void loss_tracker::on_disconnected(int peer, const core::disconnection& end) {
  loss& l = losses_[peer];
  const bool is_exhausted = l.code == errc::limit_exceeded;
  l.why = is_exhausted ? "it ran out of memory" : end.why;
  l.certainly_gone = end.peer_is_gone || is_exhausted;
  // The death that made the peer leave comes first, so that it is the one that errors name.
  if (end.dead_peer != peer && learn_of_death(end.dead_peer) &&
      !protocol_.peers[end.dead_peer].disconnected) {
    losses_[end.dead_peer].reports[peer] = {.is_death = true, .why = {}};
    lost_peers_.push_back(end.dead_peer);
  }
  if (l.certainly_gone) learn_of_death(peer);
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
  if (!losses_[peer].reports.try_emplace(reporter, report{.why = std::string(why)}).second)
    return false;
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
    if (is_own_link) protocol_.votes.advance(ctx);
  }
}

}  // namespace convene::mesh
