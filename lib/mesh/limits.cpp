// The quota on what a rank keeps for a peer that is ahead or behind, and what happens past it.

#include <algorithm>
#include <map>

#include "core/failure.hpp"
#include "mesh/protocol.hpp"

namespace convene::mesh {
namespace {

std::size_t weight_of(const list<unexpected_frame, in_queue>& queue,
                      const std::size_t& account) noexcept {
  std::size_t total = 0;
  for (const unexpected_frame& waiting : queue) total += waiting.charge.weight_on(account);
  return total;
}

std::size_t weight_of(const context& ctx, const std::size_t& account) noexcept {
  std::size_t total = ctx.charge.weight_on(account) + ctx.prefailed.weight_on(account);
  for (const auto& entry : ctx.unexpected) total += weight_of(entry.second, account);
  for (const auto& entry : ctx.tags) total += weight_of(entry.second.unexpected, account);
  ctx.streams.for_each([&](const stream& s) {
    total += s.charge.weight_on(account) + weight_of(s.inlines, account) +
             weight_of(s.messages.unexpected, account);
  });
  for (const operation* op : ctx.live) {
    if (op != nullptr) total += weight_of(op->messages.unexpected, account);
  }
  return total;
}

/// The quota that breaking `holder` would free; or aborting it, if contexts `beneath` it hold that.
struct quota_holder {
  context* holder = nullptr;
  bool beneath = false;
  std::size_t weight = 0;
};

}  // namespace

limits limits::for_size(int size) noexcept {
  const std::size_t share = (std::size_t{8} << 20) / static_cast<std::size_t>(size);
  return {.bytes = std::max(share, std::size_t{32} << 10), .quota = std::size_t{1} << 19};
}

/// Breaks the contexts that hold most of the peer's quota. It goes on until a quarter of the quota
/// is free, so that this search is rare, and returns whether it got there.
bool protocol::enforce_quota(int peer) {
  const std::size_t& account = of(peer).quota_used;
  std::map<std::pair<std::uint64_t, bool>, quota_holder> by_holder;
  finish_sweeps();
  contexts_.for_each([&](context& ctx) {
    const std::size_t weight = weight_of(ctx, account);
    context* holder = &ctx;
    while (holder != nullptr && !holder->active()) holder = holder->parent;
    if (weight == 0 || holder == nullptr) return;
    quota_holder& h = by_holder[{holder->id, holder != &ctx}];
    h = {holder, holder != &ctx, h.weight + weight};
  });
  std::vector<quota_holder> holders;
  holders.reserve(by_holder.size());
  for (const auto& entry : by_holder) holders.push_back(entry.second);
  std::ranges::sort(holders, std::greater(), &quota_holder::weight);

  const std::size_t enough = limits_.quota - limits_.quota / 4;
  for (const quota_holder& h : holders) {
    if (account <= enough) break;
    const group& ranks = *h.holder->ranks;
    const std::string message = fmt::format(
        "rank {} is too far ahead: rank {} would keep more than {} entries for its {}",
        ranks.rank_of(peer), ranks.rank(), limits_.quota,
        h.beneath ? "lanes that not every rank has opened" : "unmatched sends and cancellations");
    const error cause(errc::limit_exceeded, message, {ranks.rank_of(peer)});
    h.beneath ? abort_tree(*h.holder, cause) : fail_context(*h.holder, cause);
    finish_sweeps();
  }
  collect_contexts();
  return account <= enough;
}

/// Contexts with no active ancestor cannot be freed, so this does not search again for each one.
void protocol::enforce_own_quota() {
  const std::size_t& account = of(rank_).quota_used;
  if (account <= limits_.quota) {
    unfreed_ = 0;
  } else if (account > unfreed_ + unfreed_ / 4) {
    unfreed_ = enforce_quota(rank_) ? 0 : account;
  }
}

/// A peer that reads nothing is owed a control frame for each operation that is cancelled
/// meanwhile. Breaking the context stops them from piling up.
void protocol::bound_controls(context& ctx, int peer) {
  if (of(peer).out.controls_held() <= limits_.quota || ctx.broken) return;
  const int rank = ctx.ranks->rank_of(peer);
  const std::string message = fmt::format(
      "rank {} is too far behind: rank {} would keep more than {} control messages for it", rank,
      ctx.ranks->rank(), limits_.quota);
  fail_context(ctx, error(errc::limit_exceeded, message, {rank}));
}

std::size_t protocol::held_entries() const noexcept {
  std::size_t count = streams_.size();
  contexts_.for_each([&](const context& ctx) {
    count += 1 + ctx.live.size() + ctx.unexpected.size() + ctx.prefailed.size() + ctx.tags.size() +
             ctx.pending.size() + ctx.accept_queues.size();
  });
  for (const peer_state& p : peers_) {
    count += p.quota_used + p.contexts.size() + p.sending.size() + p.receiving.size() +
             p.unexpected_rts.size() + p.streams.size();
  }
  return count;
}

}  // namespace convene::mesh
