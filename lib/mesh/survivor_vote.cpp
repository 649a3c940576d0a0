#include <algorithm>

#include "core/failure.hpp"
#include "mesh/protocol.hpp"

namespace convene::mesh {
namespace {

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
  const peer_set& moved_on = ctx.voting->parent->votes->moved_on;
  if (!ctx.voting->rounds.needs_quorum() || moved_on.none()) return {};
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
  if (ctx.votes && ctx.votes->exclusion) return ctx.votes->exclusion;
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

context& survivor_vote::begin_shrink(operation& op, context& parent, bool needs_quorum) {
  op.sig = {.kind = detail::op_kind::shrink};
  context& ctx = attach(op, parent, context_kind::shrink, needs_quorum, false);
  if (!ctx.voting->failure) announce(*ctx.voting);
  advance(ctx);
  return ctx;
}

context& survivor_vote::begin_agree(operation& op, context& parent, bool needs_quorum, bool flag) {
  op.sig = {.kind = detail::op_kind::agree};
  context& ctx = attach(op, parent, context_kind::agree, needs_quorum, flag);
  // A vote cannot be taken back, and a call with `false` must never yield `true`.
  if (const int rank = parent.ranks->rank(); ctx.voting->rounds.own().own_flag && !flag) {
    const std::string message = fmt::format(
        "rank {} passed false, but this call resumes one that failed, in which it voted true",
        rank);
    protocol_.operations.fail_now(op, error(errc::invalid_argument, message, {rank}), true);
  }
  advance(ctx);
  return ctx;
}

bool survivor_vote::end_agree(context& ctx) {
  const bool answer = ctx.voting->rounds.own().accepted_flag;
  protocol_.contexts.leave(ctx);
  return answer;
}

/// Makes `op` the call of the oldest paused vote of its kind, or else of a new one.
context& survivor_vote::attach(operation& op, context& parent, context_kind kind, bool needs_quorum,
                               bool flag) {
  const std::vector<context*>& unfinished = parent.ensure_votes().unfinished;
  const auto paused = std::ranges::find_if(unfinished, [kind](const context* ctx) {
    return ctx->key.kind == kind && ctx->voting->is_paused;
  });
  context& ctx = paused != unfinished.end() ? **paused : open(parent, kind, needs_quorum, flag);
  op.ctx = &ctx;
  ctx.voting->call = &op;
  ctx.voting->is_paused = false;
  ++ctx.voting->number.attempt;
  return ctx;
}

context& survivor_vote::open(context& parent, context_kind kind, bool needs_quorum, bool flag) {
  const context_key key{.kind = kind};
  const error exclusion = exclusion_above(parent);
  context& ctx = exclusion ? protocol_.contexts.open_orphan(parent, key, exclusion)
                           : protocol_.contexts.open(parent, key);
  vote_state& s = *state_of(ctx);
  s.parent = &parent;
  s.number.shrink = parent.votes->own.shrink + 1;
  parent.votes->unfinished.push_back(&ctx);
  if (ctx.health.is_orphaned()) {
    s.failure = ctx.health.aborted();
  } else {
    s.rounds.begin(ctx.ranks->peers(), needs_quorum, ctx.unique_id_from(protocol_.rank()), flag,
                   links_in(ctx));
    send_vote(ctx);
  }
  return ctx;
}

/// The `shrinking` frame ends the other members' watches, with the loss that this rank is reacting
/// to, since they may not have seen it yet.
void survivor_vote::announce(vote_state& s) {
  context& parent = *s.parent;
  error cause = parent.ends_watches() ? parent.why_watches_end() : parent.known_loss();
  parent.votes->own = std::max(parent.votes->own, s.number);
  if (const int rank = parent.ranks->rank(); !cause)
    cause = error(errc::aborted, fmt::format("rank {} has called shrink", rank), {rank});
  protocol_.peers.send_to_members(parent,
                                  frames::shrinking{parent.id, s.number.shrink, s.number.attempt},
                                  core::encoded(cause));
}

void survivor_vote::pause(context& ctx) {
  vote_state& s = *ctx.voting;
  s.is_paused = !s.failure;
  if (s.is_paused) return;
  // The exclusion is permanent: the others will leave the parent, and a later call would then
  // wrongly count them as gone.
  context& parent = *s.parent;
  if (!std::exchange(parent.votes->exclusion, s.failure) && !parent.health.is_orphaned())
    protocol_.peers.send_to_members(parent, frames::excluded{parent.id});
  std::erase(parent.votes->unfinished, &ctx);
  protocol_.contexts.leave(ctx);
  advance_all(parent);
}

/// Returns null once the context has formed or been left, since frames about its vote are stale.
vote_state* survivor_vote::state_of(context& ctx) const {
  if (ctx.active() || ctx.left()) return nullptr;
  if (!ctx.voting) ctx.voting = std::make_unique<vote_state>(protocol_.rank(), protocol_.size());
  return ctx.voting.get();
}

/// Whether `peer` or this rank has been evicted, so that neither waits for the other's votes.
bool survivor_vote::is_cut_off(const context& ctx, int peer) const noexcept {
  const context* parent = ctx.voting->parent != nullptr ? ctx.voting->parent : ctx.parent;
  return parent != nullptr && (parent->is_evicted(peer) || parent->is_evicted(protocol_.rank()));
}

void survivor_vote::advance_all(const context& parent) {
  // A copy, since a vote that succeeds leaves the list.
  for (context* ctx : std::vector(parent.votes->unfinished)) advance(*ctx);
}

/// A rank that is closing sends nothing, so that the others go on without it.
void survivor_vote::send_failed(const context& ctx, const error& cause) {
  if (cause == errc::closed) return;
  protocol_.peers.send_to_members(ctx, frames::vote_failed{ctx.id, ctx.voting->number.attempt},
                                  core::encoded(cause));
}

void survivor_vote::on_moved_on(context& parent, int peer) {
  if (parent.left()) return;
  parent.ensure_votes().moved_on.set(static_cast<std::size_t>(peer));
  advance_all(parent);
}

bool survivor_vote::on(context& parent, int peer, frames::excluded /*frame*/) {
  if (parent.left()) return true;
  parent.ensure_votes().excluded.set(static_cast<std::size_t>(peer));
  advance_all(parent);
  return true;
}

bool survivor_vote::on(context& parent, int /*peer*/, frames::shrinking frame, const error& cause) {
  const call_number theirs{frame.shrink, frame.attempt};
  if (parent.left() || theirs <= parent.ensure_votes().others) return true;
  parent.votes->others = theirs;
  parent.votes->others_cause = cause;
  if (!parent.watchers.empty()) protocol_.sweeps.begin(parent);
  return true;
}

bool survivor_vote::on(context& ctx, int peer, frames::vote /*frame*/, std::string_view payload) {
  if (!carries_votes(ctx.key.kind)) return false;
  if (vote_state* s = state_of(ctx)) {
    const auto v = parse_vote(payload, protocol_.size());
    if (is_cut_off(ctx, peer)) s->rounds.ignore(peer);
    if (!v || !s->rounds.receive(peer, *v)) return false;
    advance(ctx);
  }
  return true;
}

bool survivor_vote::on(context& ctx, int peer, frames::vote_failed frame, const error& cause) {
  if (!carries_votes(ctx.key.kind)) return false;
  if (vote_state* s = state_of(ctx);
      s != nullptr && frame.attempt > s->attempts_failed && !is_cut_off(ctx, peer)) {
    s->attempts_failed = frame.attempt;
    s->why_failed = cause;
  }
  advance(ctx);
  return true;
}

std::vector<int> survivor_vote::awaited(const operation& op) const {
  const context& ctx = *op.ctx;
  std::vector<int> ranks;
  if (!ctx.voting || ctx.voting->call != &op) return ranks;
  const peer_set voters = links_in(ctx).linked;
  for (const int peer : ctx.ranks->peers()) {
    if (voters[static_cast<std::size_t>(peer)] && ctx.voting->rounds.awaits(peer))
      ranks.push_back(ctx.ranks->rank_of(peer));
  }
  return ranks;
}

link_state survivor_vote::links_in(const context& ctx) const {
  const context& parent = *ctx.voting->parent;
  const peer_set& excluded = parent.votes->excluded;
  link_state links{.linked = {}, .gone = {}, .suspects = protocol_.losses.suspects()};
  for (const int peer : ctx.ranks->peers()) {
    const auto index = static_cast<std::size_t>(peer);
    // An evicted rank gives up its votes, but counts against the quorum while it holds the parent.
    const bool is_evicted = parent.is_evicted(peer);
    const bool has_left = is_evicted ? parent.of(peer).left : ctx.of(peer).left || excluded[index];
    links.linked[index] = !has_left && !is_evicted && !protocol_.peers[peer].disconnected;
    links.gone[index] = has_left || protocol_.losses.is_gone(peer);
  }
  return links;
}

void survivor_vote::send_vote(context& ctx) {
  const std::string payload = encode(ctx.voting->rounds.own(), protocol_.size());
  const peer_set& excluded = ctx.voting->parent->votes->excluded;
  for (const int peer : ctx.ranks->peers()) {
    if (peer != protocol_.rank() && !excluded[static_cast<std::size_t>(peer)])
      protocol_.peers.send_control(peer, frames::vote{ctx.id}, payload);
  }
}

void survivor_vote::advance(context& ctx) {
  if (!ctx.voting || ctx.voting->call == nullptr) return;
  vote_state& s = *ctx.voting;
  if (s.failure) return protocol_.operations.fail_now(*s.call, s.failure, true);
  // The others go on without a rank that is excluded, so they must not get its error.
  s.failure = exclusion_above(*s.parent);
  if (s.failure) return protocol_.operations.fail_now(*s.call, s.failure, false);
  if (s.attempts_failed >= s.number.attempt && !s.rounds.has_decision())
    return protocol_.operations.fail_now(*s.call, s.why_failed, false);
  const bool is_shrink = ctx.key.kind == context_kind::shrink;
  if (is_shrink) s.failure = rival_group(ctx);
  if (s.failure) return protocol_.operations.fail_now(*s.call, s.failure, false);

  for (const auto& [peer, by] : s.parent->votes->evicted) s.rounds.ignore(peer);
  const link_state links = links_in(ctx);
  while (s.rounds.advance(links)) send_vote(ctx);
  const vote& own = s.rounds.own();
  if (own.decided && !is_shrink) return succeed(ctx);
  if (own.decided && own.proposal[static_cast<std::size_t>(protocol_.rank())])
    return form_group(ctx);
  if (!own.decided && !s.rounds.lacks_quorum()) return;
  s.failure = exclusion_from(*ctx.ranks, own, links);
  protocol_.operations.fail_now(*s.call, s.failure, false);
}

void survivor_vote::succeed(context& ctx) {
  std::erase(ctx.voting->parent->votes->unfinished, &ctx);
  operation& op = *ctx.voting->call;
  protocol_.operations.finish(op);
  protocol_.operations.make_runnable(op);
}

void survivor_vote::form_group(context& ctx) {
  const vote_state& s = *ctx.voting;
  context& parent = *s.parent;
  const vote& decision = s.rounds.own();
  std::vector<int> peers = ctx.ranks->peers();
  std::erase_if(peers,
                [&](int peer) { return !decision.proposal[static_cast<std::size_t>(peer)]; });
  ctx.agreed_id = decision.accepted_id;
  ctx.chain = descend_from(parent.chain);
  // A member whose call has failed may call again for this group, and needs no help from this rank.
  // So its later attempts must not end the watches here.
  parent.votes->own = std::max(parent.votes->own, call_number{s.number.shrink, endless});
  succeed(ctx);
  ctx.voting.reset();
  protocol_.contexts.narrow(ctx, std::move(peers));
  protocol_.evictions.carry_over(parent, ctx);
}

}  // namespace convene::mesh
