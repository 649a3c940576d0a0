#include <algorithm>
#include <map>

#include "core/failure.hpp"
#include "mesh/protocol.hpp"

namespace convene::mesh {
namespace {

std::size_t weight_of(const list<unexpected_frame, in_queue>& queue,
                      const quota_account& account) noexcept {
  std::size_t total = 0;
  for (const unexpected_frame& waiting : queue) total += waiting.charge.weight_on(account);
  return total;
}

std::size_t weight_of(const context& ctx, const quota_account& account) noexcept {
  std::size_t total = ctx.charge.weight_on(account) + ctx.prefailed.weight_on(account);
  for (const auto& entry : ctx.unexpected) total += weight_of(entry.second, account);
  for (const auto& entry : ctx.tags) total += weight_of(entry.second.unexpected, account);
  ctx.streams.for_each([&](const stream& s) {
    total += s.charge.weight_on(account) + weight_of(s.inlines, account) +
             weight_of(s.messages.unexpected, account);
  });
  for (const operation* op : ctx.collectives.live()) {
    if (op != nullptr) total += weight_of(op->messages.unexpected, account);
  }
  return total;
}

/// How much quota breaking `holder` would free. If `beneath`, the quota is held by descendants that
/// are not active, and freeing it takes an abort.
struct quota_holder {
  context* holder = nullptr;
  bool beneath = false;
  std::size_t weight = 0;
};

}  // namespace

/// Breaks the contexts that hold most of the peer's quota until a quarter of it is free, so that
/// this search is rare. Returns whether it freed that much.
bool quota_enforcer::free_quota(int peer) {
  const quota_account& account = peers_[peer].quota_used;
  std::map<std::pair<std::uint64_t, bool>, quota_holder> by_holder;
  protocol_.sweeps.finish_all();
  protocol_.contexts.all().for_each([&](context& ctx) {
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

  const std::size_t enough = quota_ - quota_ / 4;
  for (const quota_holder& h : holders) {
    if (account.get() <= enough) break;
    const group& ranks = *h.holder->ranks;
    const std::string message = fmt::format(
        "rank {} is too far ahead: rank {} would keep more than {} entries for its {}",
        ranks.rank_of(peer), ranks.rank(), quota_,
        h.beneath ? "lanes that not every rank has opened" : "unmatched sends and cancellations");
    const error cause(errc::limit_exceeded, message, {ranks.rank_of(peer)});
    h.beneath ? protocol_.failures.abort_tree(*h.holder, cause)
              : protocol_.failures.fail_context(*h.holder, cause);
    protocol_.sweeps.finish_all();
  }
  protocol_.contexts.collect();
  return account.get() <= enough;
}

bool quota_enforcer::enforce_past_half(int peer) {
  if (peer == peers_.rank()) {
    enforce_own();
    return true;
  }
  warn(peer);
  return peers_[peer].quota_used.get() <= quota_ || free_quota(peer);
}

void quota_enforcer::warn(int peer) {
  if (std::ranges::count(warned_, peer) > 0) return;
  warned_.push_back(peer);
  warnings_.push_back(
      peer == peers_.rank()
          ? fmt::format("this rank holds over half of the {} entries that it may keep for lanes "
                        "that it has dropped and another rank has never opened",
                        quota_)
          : fmt::format("this rank holds over half of the {} entries that it may keep for rank {}, "
                        "and a communicator breaks at the limit: look for sends that are never "
                        "received here, and lanes that are never opened here",
                        quota_, peer));
}

std::vector<std::string> quota_enforcer::take_warnings() {
  std::erase_if(warned_, [this](int peer) { return peers_[peer].quota_used.get() < quota_ / 4; });
  return std::exchange(warnings_, {});
}

/// Contexts with no active ancestor cannot be freed. So after a search that frees too little, the
/// next waits until the account has grown by a quarter.
void quota_enforcer::enforce_own() {
  const quota_account& account = peers_[peers_.rank()].quota_used;
  if (account.get() > quota_ / 2) warn(peers_.rank());
  if (account.get() <= quota_) {
    unfreed_ = 0;
  } else if (account.get() > unfreed_ + unfreed_ / 4) {
    unfreed_ = free_quota(peers_.rank()) ? 0 : account.get();
  }
}

void quota_enforcer::bound_controls(context& ctx, int peer) {
  if (!is_too_far_behind(peer) || ctx.health.broken()) return;
  const int rank = ctx.ranks->rank_of(peer);
  const std::string message = fmt::format(
      "rank {} is too far behind: rank {} would keep more than {} control messages for it", rank,
      ctx.ranks->rank(), quota_);
  protocol_.failures.fail_context(ctx, error(errc::limit_exceeded, message, {rank}));
}

}  // namespace convene::mesh
