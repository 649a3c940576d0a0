#include "mesh/failed_ranges.hpp"

#include <algorithm>

namespace convene::mesh {

void failed_ranges::add(std::uint64_t first, std::uint64_t end, const error& cause,
                        quota_account& account) {
  while (first < end) {
    const auto next = ranges_.upper_bound(first);
    range* before = next == ranges_.begin() ? nullptr : &std::prev(next)->second;
    if (before != nullptr && before->end > first) {
      first = before->end;
      continue;
    }
    const std::uint64_t gap_end = next == ranges_.end() ? end : std::min(end, next->first);
    if (before != nullptr && before->end == first && before->cause.code() == cause.code() &&
        before->cause.message() == cause.message()) {
      before->end = gap_end;
    } else {
      ranges_.emplace_hint(
          next, first,
          range{gap_end, cause, quota_charge(account, quota_charge::weight_with(cause))});
    }
    first = gap_end;
  }
}

error failed_ranges::find(std::uint64_t sequence) const noexcept {
  const auto next = ranges_.upper_bound(sequence);
  if (next == ranges_.begin() || std::prev(next)->second.end <= sequence) return {};
  return std::prev(next)->second.cause;
}

std::size_t failed_ranges::weight_on(const quota_account& account) const noexcept {
  std::size_t total = 0;
  for (const auto& entry : ranges_) total += entry.second.charge.weight_on(account);
  return total;
}

}  // namespace convene::mesh
