// What a node will keep for a peer that runs ahead, and what it does past that.

#include <algorithm>
#include <map>

#include "core/failure.hpp"
#include "mesh/node.hpp"

namespace convene::mesh {
namespace {

std::size_t weight_of(const list<arrival, in_queue>& queue, const std::size_t& account) noexcept {
  std::size_t total = 0;
  for (const arrival& waiting : queue) total += waiting.kept.weight_on(account);
  return total;
}

std::size_t weight_of(const lane& l, const std::size_t& account) noexcept {
  std::size_t total = l.kept.weight_on(account) + l.doomed.weight_on(account);
  for (const auto& entry : l.early) total += weight_of(entry.second, account);
  for (const auto& entry : l.tags) total += weight_of(entry.second.arrived, account);
  l.lines.for_each([&](const line& w) {
    total += w.kept.weight_on(account) + weight_of(w.notes, account) +
             weight_of(w.messages.arrived, account);
  });
  for (const exchange* x : l.live) {
    if (x != nullptr) total += weight_of(x->messages.arrived, account);
  }
  return total;
}

/// Records that breaking `holder` would free, or sealing it if they are those of lanes beneath it.
struct hoard {
  lane* holder = nullptr;
  bool beneath = false;
  std::size_t weight = 0;
};

}  // namespace

limits limits::for_size(int size) noexcept {
  const std::size_t share = (std::size_t{8} << 20) / static_cast<std::size_t>(size);
  return {.bytes = std::max(share, std::size_t{32} << 10), .records = std::size_t{1} << 19};
}

/// Breaks the lanes that hold most of the peer's records. It goes on until a quarter of the limit
/// is free, so that this search is rare, and returns whether it got there.
bool node::shed(int peer) {
  const std::size_t& account = of(peer).records;
  std::map<std::pair<std::uint64_t, bool>, hoard> by_holder;
  finish_sweeps();
  lanes_.for_each([&](lane& l) {
    const std::size_t weight = weight_of(l, account);
    lane* holder = &l;
    while (holder != nullptr && !holder->active()) holder = holder->parent;
    if (weight == 0 || holder == nullptr) return;
    hoard& h = by_holder[{holder->name, holder != &l}];
    h = {holder, holder != &l, h.weight + weight};
  });
  std::vector<hoard> hoards;
  hoards.reserve(by_holder.size());
  for (const auto& entry : by_holder) hoards.push_back(entry.second);
  std::ranges::sort(hoards, std::greater(), &hoard::weight);

  const std::size_t enough = limits_.records - limits_.records / 4;
  for (const hoard& h : hoards) {
    if (account <= enough) break;
    const group& ranks = *h.holder->ranks;
    const std::string message = fmt::format(
        "rank {} is too far ahead: rank {} would keep more than {} records of its {}",
        ranks.rank_of(peer), ranks.rank(), limits_.records,
        h.beneath ? "lanes that not every rank has opened" : "unmatched sends and notices");
    const error cause(errc::limit_exceeded, message, {ranks.rank_of(peer)});
    h.beneath ? seal(*h.holder, cause) : break_lane(*h.holder, cause);
    finish_sweeps();
  }
  tidy_lanes();
  return account <= enough;
}

/// Lanes whose ancestors have all left cannot be shed, and must not cost a search each.
void node::shed_own() {
  const std::size_t& account = of(rank_).records;
  if (account <= limits_.records) {
    unshed_ = 0;
  } else if (account > unshed_ + unshed_ / 4) {
    unshed_ = shed(rank_) ? 0 : account;
  }
}

/// A peer that reads nothing is owed a notice for each operation that is cancelled meanwhile. On a
/// broken lane there are no more of those.
void node::bound_notices(lane& l, int peer) {
  if (of(peer).out.notices_held() <= limits_.records || l.broken) return;
  const int rank = l.ranks->rank_of(peer);
  const std::string message =
      fmt::format("rank {} is too far behind: rank {} would keep more than {} notices for it", rank,
                  l.ranks->rank(), limits_.records);
  break_lane(l, error(errc::limit_exceeded, message, {rank}));
}

std::size_t node::records() const noexcept {
  std::size_t count = lines_.size();
  lanes_.for_each([&](const lane& l) {
    count += 1 + l.live.size() + l.early.size() + l.doomed.size() + l.tags.size() +
             l.pending.size() + l.boards.size();
  });
  for (const peer_state& p : peers_) {
    count += p.records + p.lanes.size() + p.sending.size() + p.receiving.size() + p.offers.size() +
             p.lines.size();
  }
  return count;
}

}  // namespace convene::mesh
