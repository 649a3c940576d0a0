#include <utility>

#include "core/failure.hpp"
#include "mesh/protocol.hpp"

namespace convene::mesh {

void evictor::evict(context& ctx, int rank) {
  protocol_.sweeps.bring_up_to_date(ctx);
  if (!ctx.is_evicted(protocol_.rank())) record(ctx, ctx.ranks->peer_of(rank), protocol_.rank());
  protocol_.contexts.collect();
}

bool evictor::on(context& ctx, int peer, frames::evicted frame) {
  if (std::cmp_greater_equal(std::max(frame.peer, frame.by), protocol_.size())) return false;
  // A rank that wakes finds its operations overdue, and may blame the others before it reads.
  if (!ctx.left() && !ctx.is_evicted(peer))
    record(ctx, static_cast<int>(frame.peer), static_cast<int>(frame.by));
  return true;
}

void evictor::apply_all(context& ctx) {
  for (const auto& [peer, by] : ctx.votes->evicted) apply(ctx, peer, by);
}

void evictor::carry_over(const context& parent, context& formed) {
  for (const auto& [peer, by] : parent.votes->evicted) {
    if (formed.ranks->rank_of(peer) >= 0)
      record(formed, peer, formed.ranks->rank_of(by) >= 0 ? by : protocol_.rank());
  }
}

void evictor::record(context& ctx, int peer, int by) {
  if (ctx.ensure_votes().evicted.try_emplace(peer, by).second && ctx.active()) apply(ctx, peer, by);
}

/// Every member passes the frame on, so it reaches each before any vote that takes it into account.
void evictor::apply(context& ctx, int peer, int by) {
  protocol_.peers.send_to_members(ctx, frames::evicted{ctx.id, static_cast<std::uint64_t>(peer),
                                                       static_cast<std::uint64_t>(by)});
  const int rank = ctx.ranks->rank_of(peer);
  const error cause(errc::peer_lost,
                    fmt::format("rank {} was evicted by rank {}", rank, ctx.ranks->rank_of(by)),
                    {rank});
  if (peer != protocol_.rank()) {
    protocol_.peers.reset_on_close(peer);
  } else if (!ctx.votes->exclusion) {
    ctx.votes->exclusion = cause;
  }
  protocol_.failures.abort_tree(ctx, cause);
  protocol_.votes.advance_all(ctx);
}

}  // namespace convene::mesh
