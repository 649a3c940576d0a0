#include "transfer/reshard_plan.hpp"

#include <algorithm>
#include <iterator>
#include <tuple>
#include <utility>

#include "core/sorted_set.hpp"

namespace convene::transfer {
namespace {

// Dividing a part among replicas more finely than this costs more in messages than it evens out.
constexpr std::size_t smallest_share = std::size_t{256} << 10;

}  // namespace

/// The dimension in which the boxes begin at the most places tells them apart best.
void holdings::sort() {
  if (boxes_.empty()) return;
  for (std::size_t d = 0, most = 0; d < boxes_.front().place.dimensions; ++d) {
    std::vector<std::size_t> begins(boxes_.size());
    std::ranges::transform(boxes_, begins.begin(),
                           [d](const held_box& b) { return b.place.begin[d]; });
    const std::size_t places = core::sorted_set(std::move(begins)).size();
    if (places > most) dimension_ = d;
    most = std::max(most, places);
  }
  std::ranges::sort(boxes_, {}, [this](const held_box& b) {
    return std::tie(b.place.begin[dimension_], b.place, b.rank, b.index);
  });
  reach_.reserve(boxes_.size());
  for (const held_box& b : boxes_)
    reach_.push_back(std::max(reach_.empty() ? 0 : reach_.back(), b.place.end[dimension_]));
}

std::span<const held_box> holdings::near(const box& wanted) const noexcept {
  if (wanted.dimensions == 0) return boxes_;
  const auto first = boxes_.begin() +
                     (std::ranges::upper_bound(reach_, wanted.begin[dimension_]) - reach_.begin());
  return {first, std::partition_point(first, boxes_.end(), [&](const held_box& b) {
            return b.place.begin[dimension_] < wanted.end[dimension_];
          })};
}

std::optional<box> reshard_planner::plan(const holdings& all, const box& wanted,
                                         std::size_t element_bytes, std::vector<held_box>& parts) {
  missing_.clear();
  if (wanted.elements() > 0) missing_.push_back(wanted);
  const std::span<const held_box> near = all.near(wanted);
  std::vector<held_box> own;
  std::ranges::copy_if(near, std::back_inserter(own),
                       [this](const held_box& b) { return b.rank == rank_; });
  sweep(own, all.dimension(), element_bytes, parts);
  sweep(near, all.dimension(), element_bytes, parts);
  return missing_.empty() ? std::nullopt : std::optional(missing_.front());
}

/// Takes what it can from each of `held`, which are in order along `dimension`. Each is compared
/// only with the missing boxes that are beside it there, so that the time is not quadratic.
void reshard_planner::sweep(std::span<const held_box> held, std::size_t dimension,
                            std::size_t element_bytes, std::vector<held_box>& parts) {
  std::vector<box> ahead = std::exchange(missing_, {});
  std::ranges::sort(ahead, std::greater(),
                    [dimension](const box& b) { return b.begin[dimension]; });
  while (!held.empty() && !(ahead.empty() && in_reach_.empty())) {
    const box& place = held.front().place;
    for (; !ahead.empty() && ahead.back().begin[dimension] <= place.end[dimension];
         ahead.pop_back())
      in_reach_.push_back(ahead.back());
    const auto last =
        std::ranges::find_if(held, [&](const held_box& b) { return b.place != place; });
    take({held.begin(), last}, element_bytes, parts);
    const auto passed = std::ranges::partition(
        in_reach_, [&](const box& b) { return b.end[dimension] > place.begin[dimension]; });
    missing_.insert(missing_.end(), passed.begin(), passed.end());
    in_reach_.erase(passed.begin(), passed.end());
    held = {last, held.end()};
  }
  missing_.insert(missing_.end(), in_reach_.begin(), in_reach_.end());
  missing_.insert(missing_.end(), ahead.begin(), ahead.end());
  in_reach_.clear();
}

/// Takes from `replicas`, which hold one box, all that it has of what is missing.
void reshard_planner::take(std::span<const held_box> replicas, std::size_t element_bytes,
                           std::vector<held_box>& parts) {
  for (std::size_t i = in_reach_.size(); i-- > 0;) {
    const std::optional<box> part = intersection(in_reach_[i], replicas.front().place);
    if (!part) continue;
    const box lack = std::exchange(in_reach_[i], in_reach_.back());
    in_reach_.pop_back();
    append_difference(lack, *part, in_reach_);
    share_out(*part, replicas, element_bytes, parts);
  }
}

/// Cuts `part` along its outermost dimension that can be cut, and gives each share to the replica
/// with the least load. Each receiver breaks ties differently, since it sees only its own load.
void reshard_planner::share_out(const box& part, std::span<const held_box> replicas,
                                std::size_t element_bytes, std::vector<held_box>& parts) {
  std::size_t d = 0;
  while (d + 1 < part.dimensions && part.extent(d) == 1) ++d;
  const std::size_t rows = part.extent(d);
  const std::size_t shares = std::max<std::size_t>(
      std::min({replicas.size(), rows, part.elements() * element_bytes / smallest_share}), 1);
  const auto load_of = [this](const held_box& b) -> std::size_t& {
    return load_[static_cast<std::size_t>(b.rank)];
  };
  box share = part;
  for (std::size_t s = 0; s < shares; ++s) {
    share.end[d] = share.begin[d] + rows / shares + (s < rows % shares ? 1 : 0);
    const held_box* source = &replicas[static_cast<std::size_t>(rank_) % replicas.size()];
    for (std::size_t i = 1; i < replicas.size(); ++i) {
      const held_box& next = replicas[(static_cast<std::size_t>(rank_) + i) % replicas.size()];
      if (load_of(next) < load_of(*source)) source = &next;
    }
    load_of(*source) += share.elements() * element_bytes;
    parts.push_back({share, source->rank, source->index});
    share.begin[d] = share.end[d];
  }
}

}  // namespace convene::transfer
