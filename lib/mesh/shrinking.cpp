// The mesh's part in a shrink: it matches the members' calls, and carries the `consensus`'s votes.

#include <algorithm>

#include "core/failure.hpp"
#include "mesh/protocol.hpp"

namespace convene::mesh {
namespace {

shrink_calls& calls_on(context& ctx) {
  if (!ctx.shrinks) ctx.shrinks = std::make_unique<shrink_calls>();
  return *ctx.shrinks;
}

/// Why this rank does not go on.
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

/// A member that has gone on from the parent takes no part in a later shrink of it. To take it for
/// gone would give the rest a quorum of their own.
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

/// Why this rank may not go on from `ctx`, or from the lanes and the group above it.
error exclusion_above(const context& ctx) {
  if (ctx.shrinks && ctx.shrinks->exclusion) return ctx.shrinks->exclusion;
  return ctx.key.kind == context_kind::lane && ctx.parent != nullptr ? exclusion_above(*ctx.parent)
                                                                     : error();
}

std::shared_ptr<shrink_chain> descend_from(std::shared_ptr<shrink_chain>& parent) {
  if (!parent) parent = std::make_shared<shrink_chain>();
  // Groups that have been left are passed over, or the chain would grow with every shrink.
  while (parent->parent.use_count() == 1) parent->parent = parent->parent->parent;
  return std::make_shared<shrink_chain>(shrink_chain{parent});
}

}  // namespace

context& protocol::begin_shrink(operation& op, context& parent, bool needs_quorum) {
  shrink_calls& calls = calls_on(parent);
  const auto paused = std::ranges::find_if(
      calls.unfinished, [](const context* ctx) { return ctx->shrink->is_paused; });
  context& ctx = paused != calls.unfinished.end() ? **paused : open_shrink(parent, needs_quorum);
  op.sig = {.kind = detail::op_kind::shrink};
  op.ctx = &ctx;
  ctx.shrink->call = &op;
  ctx.shrink->is_paused = false;
  ++ctx.shrink->number.attempt;
  if (!ctx.shrink->failure) announce_shrink(*ctx.shrink);
  advance_shrink(ctx);
  return ctx;
}

context& protocol::open_shrink(context& parent, bool needs_quorum) {
  const context_key key{.kind = context_kind::shrink};
  const error exclusion = exclusion_above(parent);
  context& ctx = exclusion ? make_orphan(parent, key, exclusion) : open(parent, key);
  if (!ctx.shrink) ctx.shrink = std::make_unique<shrink_state>(rank_, size());
  shrink_state& s = *ctx.shrink;
  s.parent = &parent;
  s.number.shrink = parent.shrinks->own.shrink + 1;
  parent.shrinks->unfinished.push_back(&ctx);
  if (ctx.orphaned) {
    s.failure = ctx.aborted;
  } else {
    s.votes.begin(ctx.ranks->peers(), needs_quorum, ctx.unique_id_from(rank_), links_in(ctx));
    send_vote(ctx);
  }
  return ctx;
}

/// The `shrinking` frame ends the other members' watches, with the loss that this rank is reacting
/// to, since they may not have seen it yet.
void protocol::announce_shrink(shrink_state& s) {
  context& parent = *s.parent;
  error cause = parent.ends_watches() ? parent.why_watches_end() : parent.known_loss();
  parent.shrinks->own = std::max(parent.shrinks->own, s.number);
  if (const int rank = parent.ranks->rank(); !cause)
    cause = error(errc::aborted, fmt::format("rank {} has called shrink", rank), {rank});
  send_control_to_all(
      parent,
      {.type = frame_type::shrinking, .sequence = s.number.shrink, .number = s.number.attempt},
      encoded(cause));
}

void protocol::pause_shrink(context& ctx) {
  shrink_state& s = *ctx.shrink;
  s.is_paused = !s.failure;
  if (s.is_paused) return;
  // The others will leave the parent, and a later call would then take them for gone.
  context& parent = *s.parent;
  if (!std::exchange(parent.shrinks->exclusion, s.failure) && !parent.orphaned)
    send_control_to_all(parent, {.type = frame_type::excluded});
  std::erase(parent.shrinks->unfinished, &ctx);
  leave(ctx);
  for (context* other : std::vector(parent.shrinks->unfinished)) advance_shrink(*other);
}

void protocol::on_shrink_control(context& parent, int peer, const header& head,
                                 const error& cause) {
  if (parent.left) return;
  shrink_calls& calls = calls_on(parent);
  if (head.type != frame_type::shrinking) {
    (head.type == frame_type::excluded ? calls.excluded : calls.moved_on)
        .set(static_cast<std::size_t>(peer));
    for (context* ctx : std::vector(calls.unfinished)) advance_shrink(*ctx);
  } else if (const call_number theirs{head.sequence, head.number}; theirs > calls.others) {
    calls.others = theirs;
    calls.others_cause = cause;
    if (!parent.watchers.empty()) begin_sweep(parent);
  }
}

bool protocol::on_shrink_frame(context& ctx, int peer, const header& head, const std::byte* payload,
                               const error& cause) {
  if (ctx.key.kind != context_kind::shrink) return false;
  if (!ctx.forming || ctx.left) return true;
  if (!ctx.shrink) ctx.shrink = std::make_unique<shrink_state>(rank_, size());
  if (head.type == frame_type::vote) {
    const auto v = parse_vote({reinterpret_cast<const char*>(payload), head.length}, size());
    if (!v || !ctx.shrink->votes.receive(peer, *v)) return false;
  } else if (head.number > ctx.shrink->attempts_failed) {
    ctx.shrink->attempts_failed = head.number;
    ctx.shrink->why_failed = cause;
  }
  advance_shrink(ctx);
  return true;
}

link_state protocol::links_in(const context& ctx) const {
  const peer_set& excluded = ctx.shrink->parent->shrinks->excluded;
  link_state links{.linked = {}, .gone = {}, .suspects = suspects_};
  for (const int peer : ctx.ranks->peers()) {
    const auto index = static_cast<std::size_t>(peer);
    const bool has_left = ctx.of(peer).left || excluded[index];
    links.linked[index] = !has_left && !of(peer).disconnected;
    links.gone[index] = has_left || of(peer).certainly_gone;
  }
  return links;
}

void protocol::send_vote(context& ctx) {
  const std::string payload = encode(ctx.shrink->votes.own(), size());
  const peer_set& excluded = ctx.shrink->parent->shrinks->excluded;
  for (const int peer : ctx.ranks->peers()) {
    if (peer != rank_ && !excluded[static_cast<std::size_t>(peer)])
      send_control(peer, {.type = frame_type::vote, .context_id = ctx.id}, payload);
  }
}

void protocol::advance_shrink(context& ctx) {
  if (!ctx.shrink || ctx.shrink->call == nullptr) return;
  shrink_state& s = *ctx.shrink;
  if (!s.failure) s.failure = exclusion_above(*s.parent);
  if (s.failure) return fail_operation(*s.call, s.failure, true);
  if (s.attempts_failed >= s.number.attempt && !s.votes.has_decision())
    return fail_operation(*s.call, s.why_failed, false);
  s.failure = rival_group(ctx);
  if (s.failure) return fail_operation(*s.call, s.failure, false);

  const link_state links = links_in(ctx);
  while (s.votes.advance(links)) send_vote(ctx);
  const vote& own = s.votes.own();
  if (own.decided && own.proposal[static_cast<std::size_t>(rank_)]) return conclude_shrink(ctx);
  if (!own.decided && !s.votes.lacks_quorum()) return;
  s.failure = exclusion_from(*ctx.ranks, own, links);
  fail_operation(*s.call, s.failure, false);
}

void protocol::conclude_shrink(context& ctx) {
  shrink_state& s = *ctx.shrink;
  context& parent = *s.parent;
  const vote& decision = s.votes.own();
  std::vector<int> peers = ctx.ranks->peers();
  std::erase_if(peers,
                [&](int peer) { return !decision.proposal[static_cast<std::size_t>(peer)]; });
  ctx.agreed_id = decision.accepted_id;
  ctx.chain = descend_from(parent.chain);
  // A member whose call has failed may yet call again for this group, and needs nobody for that.
  parent.shrinks->own =
      std::max(parent.shrinks->own, call_number{s.number.shrink, context::endless});
  std::erase(parent.shrinks->unfinished, &ctx);
  operation& op = *s.call;
  finish(op);
  make_runnable(op);
  ctx.shrink.reset();
  narrow(ctx, std::move(peers));
}

}  // namespace convene::mesh
