#include "tensor/overlap.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <queue>
#include <ranges>
#include <tuple>
#include <vector>

#include "core/sorted_set.hpp"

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

/// The memory of a view, whatever the order of its elements.
struct footprint {
  std::uintptr_t first = 0;  // Its lowest address.
  std::vector<axis> axes;    // They all ascend, and the finest is last.
  bool repeats = false;      // An axis had one offset twice, which has been left out.
  // Each axis steps past all that the finer ones reach, so the runs are in order and apart. That is
  // true of every view that is cut from a contiguous tensor.
  bool is_nested = true;
};

/// An axis with the same offsets as `a`, each once, in ascending order.
axis ascending(const axis& a) {
  if (!a.list) return {a.stride == 0 ? 1 : a.extent, std::abs(a.stride)};
  const auto offsets = std::make_shared<std::vector<std::ptrdiff_t>>(
      core::sorted_set(std::vector(a.list.get(), a.list.get() + a.extent)));
  return {offsets->size(), 0, {offsets, offsets->data()}};
}

/// The least distance between two indices of an ascending axis.
std::ptrdiff_t least_gap(const axis& a) noexcept {
  std::ptrdiff_t least = a.at(1);
  for (std::size_t i = 2; a.list && i < a.extent; ++i)
    least = std::min(least, a.at(i) - a.at(i - 1));
  return least;
}

footprint footprint_of(std::uintptr_t lowest, const layout& strided) {
  footprint made{.first = lowest, .axes = {}};
  for (const axis& given : strided.axes()) {
    axis sorted = ascending(given);
    made.repeats = made.repeats || sorted.extent < given.extent;
    if (sorted.extent > 1) made.axes.push_back(std::move(sorted));
  }
  std::ranges::sort(made.axes, std::greater(), least_gap);
  auto reached = static_cast<std::ptrdiff_t>(strided.element_bytes());
  for (const axis& a : std::views::reverse(made.axes)) {
    made.is_nested = made.is_nested && least_gap(a) >= reached;
    reached += a.at(a.extent - 1);
  }
  return made;
}

/// A footprint's runs, in order of their addresses. It stores them only if it is not nested.
class run_sequence {
 public:
  run_sequence(const footprint& memory, std::size_t element_bytes)
      : first_(memory.first), layout_(element_bytes, memory.axes) {
    if (memory.is_nested) return;
    sorted_.resize(layout_.size_bytes() / layout_.run_bytes());
    std::ranges::generate(sorted_, [this] { return *walk(); });
    std::ranges::sort(sorted_, std::greater());
  }

  std::size_t run_bytes() const noexcept { return layout_.run_bytes(); }

  /// Where the next run begins, if there is one.
  std::optional<std::uintptr_t> next() noexcept {
    if (sorted_.empty()) return walk();
    const std::uintptr_t lowest = sorted_.back();
    sorted_.pop_back();
    return lowest;
  }

 private:
  std::optional<std::uintptr_t> walk() noexcept {
    if (run_ == strip_.count) {
      const std::size_t left = layout_.size_bytes() - walked_;
      if (left == 0) return std::nullopt;
      strip_ =
          layout_.is_contiguous() ? strip{0, left, 1, 0, nullptr} : layout_.strip_at(walked_, left);
      walked_ += strip_.bytes();
      run_ = 0;
    }
    return first_ + static_cast<std::uintptr_t>(strip_.at(run_++));
  }

  std::uintptr_t first_;
  layout layout_;
  strip strip_{};
  std::size_t run_ = 0;  // The next one of `strip_`.
  std::size_t walked_ = 0;
  std::vector<std::uintptr_t> sorted_;
};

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
  const footprint memory = footprint_of(0, *strided);
  if (memory.repeats || memory.is_nested) return memory.repeats;
  if (strided->size_bytes() / strided->run_bytes() > max_listed_runs) return true;
  run_sequence runs(memory, strided->element_bytes());
  std::uintptr_t end = 0;
  while (const auto begin = runs.next()) {
    if (*begin < end) return true;
    end = *begin + runs.run_bytes();
  }
  return false;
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
  // The runs of strided regions whose bounds meet another's are merged in, one at a time.
  struct queued_run {
    interval place;
    run_sequence* rest;
  };
  const auto is_later = [](const queued_run& a, const queued_run& b) {
    return a.place.begin > b.place.begin;
  };
  std::priority_queue<queued_run, std::vector<queued_run>, decltype(is_later)> queue(is_later);
  std::deque<run_sequence> sequences;
  const auto queue_next = [&queue](run_sequence& runs, std::size_t owner) {
    if (const auto begin = runs.next())
      queue.push({{*begin, *begin + runs.run_bytes(), owner}, &runs});
  };

  std::uintptr_t furthest = 0;  // Of the bounds so far.
  interval last;  // Of the intervals so far, the one that ends last, and the last that is written.
  interval last_written;
  for (auto unseen = bounds.begin(); unseen != bounds.end() || !queue.empty();) {
    interval next;
    if (!queue.empty() && (unseen == bounds.end() || queue.top().place.begin <= unseen->begin)) {
      const queued_run first = queue.top();
      queue.pop();
      next = first.place;
      queue_next(*first.rest, next.owner);
    } else {
      next = *unseen++;
      const bool meets =
          next.begin < furthest || (unseen != bounds.end() && unseen->begin < next.end);
      furthest = std::max(furthest, next.end);
      if (const layout* const strided = regions[next.owner].strided; strided != nullptr && meets) {
        queue_next(
            sequences.emplace_back(footprint_of(next.begin, *strided), strided->element_bytes()),
            next.owner);
        continue;
      }
    }
    const bool is_written = regions[next.owner].is_written;
    const interval& other = is_written ? last : last_written;
    if (next.begin < other.end) return std::minmax({other.owner, next.owner});
    if (next.end > last.end) last = next;
    if (is_written) last_written = next;
  }
  return std::nullopt;
}

}  // namespace convene::kernels
