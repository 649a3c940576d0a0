#include <algorithm>

#include "core/failure.hpp"
#include "mesh/protocol.hpp"

namespace convene::mesh {
namespace {

shrink_calls& calls_on(context& ctx) {
  if (!ctx.shrinks) ctx.shrinks = std::make_unique<shrink_calls>();
  return *ctx.shrinks;
}

/// The error of a rank that the decision leaves out, or that finds no quorum.
error exclusion_from(const group& ranks, const vote& own, const link_state& links) {
  std::vector<int> unreached;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const auto peer = static_cast<std::size_t>(ranks.peer_of(rank));
    if (!links.linked[peer] && !links.gone[peer]) unreached.push_back(rank);
  }
  if (own.decided && own.has_quorum) {
    return error(errc::peer_lost,
                 fmt::format("rank {} was left out, as a link between it and another member has "
                             "failed, and the others have gone on",
                             ranks.rank()),
                 {ranks.rank()});
  }
  return error(
      errc::no_quorum,
      fmt::format("rank {} has no quorum: too few members have links to it and to each "
                  "other{}{}",
                  ranks.rank(), unreached.empty() ? "" : ", and it cannot tell what has become of ",
                  unreached.empty() ? "" : core::name_ranks(unreached)),
      unreached);
}

/// Returns an error if a member has left the parent for an earlier shrink's group. It takes no part
/// in this shrink, and to count it as gone would give the rest a second quorum.
error rival_group(const context& ctx) {
  const peer_set& moved_on = ctx.shrink->parent->shrinks->moved_on;
  if (!ctx.shrink->votes.needs_quorum() || moved_on.none()) return {};
  for (int rank = 0; rank < ctx.ranks->size(); ++rank) {
    const int peer = ctx.ranks->peer_of(rank);
    if (!moved_on[static_cast<std::size_t>(peer)] || ctx.of(peer).opened) continue;
    return error(
        errc::no_quorum,
        fmt::format("rank {} has no quorum: rank {} has gone on in a group that an earlier "
                    "shrink made",
                    ctx.ranks->rank(), rank),
        {rank});
  }
  return {};
}

/// The `exclusion` of `ctx`, or else of the nearest ancestor in its group that has one.
error exclusion_above(const context& ctx) {
  if (ctx.shrinks && ctx.shrinks->exclusion) return ctx.shrinks->exclusion;
  return ctx.key.kind == context_kind::lane && ctx.parent != nullptr ? exclusion_above(*ctx.parent)
                                                                     : error();
}

std::shared_ptr<shrink_chain> descend_from(std::shared_ptr<shrink_chain>& parent) {
  if (!parent) parent = std::make_shared<shrink_chain>();
  // Skip the groups that have been left, or the chain would grow with every shrink.
  while (parent->parent.use_count() == 1) parent->parent = parent->parent->parent;
  return std::make_shared<shrink_chain>(shrink_chain{parent});
}

}  // namespace

context& survivor_vote::begin(operation& op, context& parent, bool needs_quorum) {
  shrink_calls& calls = calls_on(parent);
  const auto paused = std::ranges::find_if(
      calls.unfinished, [](const context* ctx) { return ctx->shrink->is_paused; });
  context& ctx = paused != calls.unfinished.end() ? **paused : open(parent, needs_quorum);
  op.sig = {.kind = detail::op_kind::shrink};
  op.ctx = &ctx;
  ctx.shrink->call = &op;
  ctx.shrink->is_paused = false;
  ++ctx.shrink->number.attempt;
  if (!ctx.shrink->failure) announce(*ctx.shrink);
  advance(ctx);
  return ctx;
}

context& survivor_vote::open(context& parent, bool needs_quorum) {
  const context_key key{.kind = context_kind::shrink};
  const error exclusion = exclusion_above(parent);
  context& ctx = exclusion ? protocol_.contexts.open_orphan(parent, key, exclusion)
                           : protocol_.contexts.open(parent, key);
  shrink_state& s = *state_of(ctx);
  s.parent = &parent;
  s.number.shrink = parent.shrinks->own.shrink + 1;
  parent.shrinks->unfinished.push_back(&ctx);
  if (ctx.health.is_orphaned()) {
    s.failure = ctx.health.aborted();
  } else {
    s.votes.begin(ctx.ranks->peers(), needs_quorum, ctx.unique_id_from(protocol_.rank()),
                  links_in(ctx));
    send_vote(ctx);
  }
  return ctx;
}

/// The `shrinking` frame ends the other members' watches, with the loss that this rank is reacting
/// to, since they may not have seen it yet.
void survivor_vote::announce(shrink_state& s) {
  context& parent = *s.parent;
  error cause = parent.ends_watches() ? parent.why_watches_end() : parent.known_loss();
  parent.shrinks->own = std::max(parent.shrinks->own, s.number);
  if (const int rank = parent.ranks->rank(); !cause)
    cause = error(errc::aborted, fmt::format("rank {} has called shrink", rank), {rank});
  protocol_.peers.send_to_members(parent,
                                  frames::shrinking{parent.id, s.number.shrink, s.number.attempt},
                                  core::encoded(cause));
}

void survivor_vote::pause(context& ctx) {
  shrink_state& s = *ctx.shrink;
  s.is_paused = !s.failure;
  if (s.is_paused) return;
  // The exclusion is permanent: the others will leave the parent, and a later call would then
  // wrongly count them as gone.
  context& parent = *s.parent;
  if (!std::exchange(parent.shrinks->exclusion, s.failure) && !parent.health.is_orphaned())
    protocol_.peers.send_to_members(parent, frames::excluded{parent.id});
  std::erase(parent.shrinks->unfinished, &ctx);
  protocol_.contexts.leave(ctx);
  advance_all(parent);
}

/// Returns null once the context has formed or been left, since frames about its shrink are stale.
shrink_state* survivor_vote::state_of(context& ctx) const {
  if (ctx.active() || ctx.left()) return nullptr;
  if (!ctx.shrink) ctx.shrink = std::make_unique<shrink_state>(protocol_.rank(), protocol_.size());
  return ctx.shrink.get();
}

void survivor_vote::advance_all(const context& parent) {
  // A copy, since a shrink that concludes leaves the list.
  for (context* ctx : std::vector(parent.shrinks->unfinished)) advance(*ctx);
}

/// A rank that is closing sends nothing, so that the others go on without it.
void survivor_vote::send_failed(const context& ctx, const error& cause) {
  if (cause == errc::closed) return;
  protocol_.peers.send_to_members(ctx, frames::shrink_failed{ctx.id, ctx.shrink->number.attempt},
                                  core::encoded(cause));
}

void survivor_vote::on_moved_on(context& parent, int peer) {
  if (parent.left()) return;
  calls_on(parent).moved_on.set(static_cast<std::size_t>(peer));
  advance_all(parent);
}

bool survivor_vote::on(context& parent, int peer, frames::excluded /*frame*/) {
  if (parent.left()) return true;
  calls_on(parent).excluded.set(static_cast<std::size_t>(peer));
  advance_all(parent);
  return true;
}

bool survivor_vote::on(context& parent, int /*peer*/, frames::shrinking frame, const error& cause) {
  const call_number theirs{frame.shrink, frame.attempt};
  if (parent.left() || theirs <= calls_on(parent).others) return true;
  parent.shrinks->others = theirs;
  parent.shrinks->others_cause = cause;
  if (!parent.watchers.empty()) protocol_.sweeps.begin(parent);
  return true;
}

bool survivor_vote::on(context& ctx, int peer, frames::vote /*frame*/, std::string_view payload) {
  if (ctx.key.kind != context_kind::shrink) return false;
  if (shrink_state* s = state_of(ctx)) {
    const auto v = parse_vote(payload, protocol_.size());
    if (!v || !s->votes.receive(peer, *v)) return false;
    advance(ctx);
  }
  return true;
}

bool survivor_vote::on(context& ctx, int /*peer*/, frames::shrink_failed frame,
                       const error& cause) {
  if (ctx.key.kind != context_kind::shrink) return false;
  if (shrink_state* s = state_of(ctx); s != nullptr && frame.attempt > s->attempts_failed) {
    s->attempts_failed = frame.attempt;
    s->why_failed = cause;
  }
  advance(ctx);
  return true;
}

std::vector<int> survivor_vote::awaited(const operation& op) const {
  const context& ctx = *op.ctx;
  std::vector<int> ranks;
  if (!ctx.shrink || ctx.shrink->call != &op) return ranks;
  const peer_set voters = links_in(ctx).linked;
  for (const int peer : ctx.ranks->peers()) {
    if (voters[static_cast<std::size_t>(peer)] && ctx.shrink->votes.awaits(peer))
      ranks.push_back(ctx.ranks->rank_of(peer));
  }
  return ranks;
}

link_state survivor_vote::links_in(const context& ctx) const {
  const peer_set& excluded = ctx.shrink->parent->shrinks->excluded;
  link_state links{.linked = {}, .gone = {}, .suspects = protocol_.losses.suspects()};
  for (const int peer : ctx.ranks->peers()) {
    const auto index = static_cast<std::size_t>(peer);
    const bool has_left = ctx.of(peer).left || excluded[index];
    links.linked[index] = !has_left && !protocol_.peers[peer].disconnected;
    links.gone[index] = has_left || protocol_.losses.is_gone(peer);
  }
  return links;
}

void survivor_vote::send_vote(context& ctx) {
  const std::string payload = encode(ctx.shrink->votes.own(), protocol_.size());
  const peer_set& excluded = ctx.shrink->parent->shrinks->excluded;
  for (const int peer : ctx.ranks->peers()) {
    if (peer != protocol_.rank() && !excluded[static_cast<std::size_t>(peer)])
      protocol_.peers.send_control(peer, frames::vote{ctx.id}, payload);
  }
}

void survivor_vote::advance(context& ctx) {
  if (!ctx.shrink || ctx.shrink->call == nullptr) return;
  shrink_state& s = *ctx.shrink;
  if (!s.failure) s.failure = exclusion_above(*s.parent);
  if (s.failure) return protocol_.operations.fail_now(*s.call, s.failure, true);
  if (s.attempts_failed >= s.number.attempt && !s.votes.has_decision())
    return protocol_.operations.fail_now(*s.call, s.why_failed, false);
  s.failure = rival_group(ctx);
  if (s.failure) return protocol_.operations.fail_now(*s.call, s.failure, false);

  const link_state links = links_in(ctx);
  while (s.votes.advance(links)) send_vote(ctx);
  const vote& own = s.votes.own();
  if (own.decided && own.proposal[static_cast<std::size_t>(protocol_.rank())]) return conclude(ctx);
  if (!own.decided && !s.votes.lacks_quorum()) return;
  s.failure = exclusion_from(*ctx.ranks, own, links);
  protocol_.operations.fail_now(*s.call, s.failure, false);
}

void survivor_vote::conclude(context& ctx) {
  shrink_state& s = *ctx.shrink;
  context& parent = *s.parent;
  const vote& decision = s.votes.own();
  std::vector<int> peers = ctx.ranks->peers();
  std::erase_if(peers,
                [&](int peer) { return !decision.proposal[static_cast<std::size_t>(peer)]; });
  ctx.agreed_id = decision.accepted_id;
  ctx.chain = descend_from(parent.chain);
  // A member whose call has failed may call again for this group, and needs no help from this rank.
  // So its later attempts must not end the watches here.
  parent.shrinks->own = std::max(parent.shrinks->own, call_number{s.number.shrink, endless});
  std::erase(parent.shrinks->unfinished, &ctx);
  operation& op = *s.call;
  protocol_.operations.finish(op);
  protocol_.operations.make_runnable(op);
  ctx.shrink.reset();
  protocol_.contexts.narrow(ctx, std::move(peers));
}

}  // namespace convene::mesh
