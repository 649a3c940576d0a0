#include "transfer/reshard_plan.hpp"

#include <algorithm>
#include <tuple>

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
  for (const held_box& own : near) {
    if (own.rank == rank_) take({&own, 1}, element_bytes, parts);
  }
  for (auto first = near.begin(); first != near.end() && !missing_.empty();) {
    const auto last =
        std::find_if(first, near.end(), [&](const held_box& b) { return b.place != first->place; });
    take({first, last}, element_bytes, parts);
    first = last;
  }
  return missing_.empty() ? std::nullopt : std::optional(missing_.front());
}

/// Takes from `replicas`, which hold one box, all that it has of what is missing.
void reshard_planner::take(std::span<const held_box> replicas, std::size_t element_bytes,
                           std::vector<held_box>& parts) {
  for (std::size_t i = missing_.size(); i-- > 0;) {
    const box lack = missing_[i];
    const std::optional<box> part = intersection(lack, replicas.front().place);
    if (!part) continue;
    missing_[i] = missing_.back();
    missing_.pop_back();
    append_difference(lack, *part, missing_);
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
    const held_box* source = nullptr;
    for (std::size_t i = 0; i < replicas.size(); ++i) {
      const held_box& next = replicas[(static_cast<std::size_t>(rank_) + i) % replicas.size()];
      if (source == nullptr || load_of(next) < load_of(*source)) source = &next;
    }
    load_of(*source) += share.elements() * element_bytes;
    parts.push_back({share, source->rank, source->index});
    share.begin[d] = share.end[d];
  }
}

}  // namespace convene::transfer
