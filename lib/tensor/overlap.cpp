#include "tensor/overlap.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <tuple>
#include <vector>

namespace convene::kernels {
namespace {

constexpr std::size_t max_listed_runs = std::size_t{1} << 20;

/// Addresses that belong to one of the regions.
struct interval {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  std::size_t owner = 0;
};

interval bounds_of(const region& r, std::size_t owner) noexcept {
  const auto first = reinterpret_cast<std::uintptr_t>(r.first);
  if (r.strided == nullptr) return {first, first + r.bytes, owner};
  interval bounds{first, first + r.strided->element_bytes(), owner};
  for (const axis& a : r.strided->axes()) {
    const auto [least, greatest] = a.bounds();
    bounds.begin += static_cast<std::uintptr_t>(least);
    bounds.end += static_cast<std::uintptr_t>(greatest);
  }
  return bounds;
}

/// Appends the memory of a view. The order of its elements does not matter here, so its axes are
/// first put in the order that gives the longest runs.
void append_runs(std::uintptr_t first, const layout& strided, std::size_t owner,
                 std::vector<interval>& runs) {
  std::vector<axis> axes = strided.axes();
  std::erase_if(axes, [](const axis& a) { return !a.list && a.stride == 0; });
  for (axis& a : axes) {
    if (a.stride < 0) first += static_cast<std::uintptr_t>(a.at(a.extent - 1));
    a.stride = std::abs(a.stride);
  }
  std::ranges::sort(axes, std::greater(),
                    [](const axis& a) { return std::pair(!!a.list, a.stride); });
  const layout sorted(strided.element_bytes(), std::move(axes));
  if (sorted.is_contiguous()) return runs.push_back({first, first + sorted.size_bytes(), owner});
  for (std::size_t done = 0; done < sorted.size_bytes();) {
    const strip next = sorted.strip_at(done, sorted.size_bytes() - done);
    for (std::size_t i = 0; i < next.count; ++i) {
      const std::uintptr_t begin = first + static_cast<std::uintptr_t>(next.at(i));
      runs.push_back({begin, begin + next.width, owner});
    }
    done += next.bytes();
  }
}

/// The least distance between two indices of an axis that has several.
std::ptrdiff_t least_gap(const axis& a) {
  if (!a.list) return std::abs(a.stride);
  std::vector<std::ptrdiff_t> offsets(a.list.get(), a.list.get() + a.extent);
  std::ranges::sort(offsets);
  std::ptrdiff_t least = std::numeric_limits<std::ptrdiff_t>::max();
  for (std::size_t i = 1; i < offsets.size(); ++i)
    least = std::min(least, offsets[i] - offsets[i - 1]);
  return least;
}

/// Whether two layouts step alike, which shows without a walk that they have the same runs.
bool have_equal_axes(const layout& a, const layout& b) noexcept {
  return a.element_bytes() == b.element_bytes() &&
         std::ranges::equal(a.axes(), b.axes(), [](const axis& x, const axis& y) {
           return x.extent == y.extent && x.stride == y.stride && x.list == y.list;
         });
}

/// The bounds of each region that has memory, in order. Of tied regions, only one is listed.
std::vector<interval> sorted_bounds(std::span<const region> regions, ties tied) {
  std::vector<interval> bounds;
  bounds.reserve(regions.size());
  for (std::size_t i = 0; i < regions.size(); ++i) {
    if (regions[i].bytes > 0) bounds.push_back(bounds_of(regions[i], i));
  }
  std::ranges::sort(bounds, {}, [](const interval& b) { return std::tie(b.begin, b.end); });
  if (tied == ties::refused) return bounds;
  const auto copies = std::ranges::unique(bounds, [regions](const interval& a, const interval& b) {
    const region& one = regions[a.owner];
    const region& other = regions[b.owner];
    return one.is_written && other.is_written && is_same_memory(one, other);
  });
  bounds.erase(copies.begin(), copies.end());
  return bounds;
}

}  // namespace

bool overlaps_itself(const layout* strided) {
  if (strided == nullptr) return false;
  // The elements are apart if each axis steps past all that the finer axes reach, as is true of
  // every view that is cut from a contiguous tensor without repeating a block.
  std::vector<std::pair<std::ptrdiff_t, std::ptrdiff_t>> gaps_and_reaches;
  for (const axis& a : strided->axes()) {
    const auto [least, greatest] = a.bounds();
    if (a.extent > 1) gaps_and_reaches.emplace_back(least_gap(a), greatest - least);
  }
  std::ranges::sort(gaps_and_reaches);
  auto reached = static_cast<std::ptrdiff_t>(strided->element_bytes());
  bool is_nested = true;
  for (const auto& [gap, reach] : gaps_and_reaches) {
    is_nested = is_nested && gap >= reached;
    reached += reach;
  }
  if (is_nested) return false;
  if (gaps_and_reaches.front().first == 0 ||
      strided->size_bytes() / strided->run_bytes() > max_listed_runs) {
    return true;
  }
  std::vector<interval> runs;
  append_runs(std::uintptr_t{1} << 63U, *strided, 0, runs);  // So that no offset wraps.
  std::ranges::sort(runs, {}, &interval::begin);
  const auto is_past = [](const interval& a, const interval& b) { return a.end > b.begin; };
  return std::ranges::adjacent_find(runs, is_past) != runs.end();
}

bool is_part_of(const region& part, const region& whole, std::size_t offset) noexcept {
  if (offset == 0 && part.strided != nullptr && whole.strided != nullptr &&
      have_equal_axes(*part.strided, *whole.strided)) {
    return part.first == whole.first;
  }
  buffer_cursor a = part.cursor();
  buffer_cursor b = whole.cursor().part(part.bytes, offset);
  while (a.remaining() > 0) {
    const std::span<std::byte> run = b.peek(a.peek(a.remaining()).size());
    if (run.data() != a.peek(run.size()).data()) return false;
    a.advance(run.size());
    b.advance(run.size());
  }
  return true;
}

std::optional<std::pair<std::size_t, std::size_t>> find_overlap(std::span<const region> regions,
                                                                ties tied) {
  const std::vector<interval> bounds = sorted_bounds(regions, tied);
  // Only a strided region whose bounds meet another's needs a closer look.
  std::vector<interval> all;
  all.reserve(bounds.size());
  std::uintptr_t furthest = 0;
  for (std::size_t i = 0; i < bounds.size(); ++i) {
    const interval& own = bounds[i];
    const region& r = regions[own.owner];
    const bool meets =
        own.begin < furthest || (i + 1 < bounds.size() && bounds[i + 1].begin < own.end);
    if (r.strided != nullptr && meets) {
      append_runs(reinterpret_cast<std::uintptr_t>(r.first), *r.strided, own.owner, all);
    } else {
      all.push_back(own);
    }
    furthest = std::max(furthest, own.end);
  }
  std::ranges::sort(all, {}, &interval::begin);

  interval last;  // Of those so far, the one that ends last, and the last to end that is written.
  interval last_written;
  for (const interval& next : all) {
    const bool is_written = regions[next.owner].is_written;
    const interval& other = is_written ? last : last_written;
    if (next.begin < other.end) return std::minmax({other.owner, next.owner});
    if (next.end > last.end) last = next;
    if (is_written) last_written = next;
  }
  return std::nullopt;
}

}  // namespace convene::kernels
