#include "tensor/buffer_cursor.hpp"

#include <array>
#include <type_traits>
#include <utility>

#include "core/prefetch.hpp"

namespace convene::kernels {
namespace {

constexpr std::size_t line_bytes = 64;
constexpr std::size_t page_bytes = 4096;

/// Calls `copy(run, width)` for each run of less than a cache line. The width of a single element
/// is passed as a constant, so that its `memcpy` is one instruction.
template <class Copy>
void copy_tiny_runs(const strip& runs, Copy copy) noexcept {
  const auto each = [&](auto width) {
    for (std::size_t run = 0; run < runs.count; ++run) copy(run, width);
  };
  switch (runs.width) {
    case 1:
      return each(std::integral_constant<std::size_t, 1>());
    case 2:
      return each(std::integral_constant<std::size_t, 2>());
    case 4:
      return each(std::integral_constant<std::size_t, 4>());
    case 8:
      return each(std::integral_constant<std::size_t, 8>());
    default:
      return each(runs.width);
  }
}

/// Calls `copy(run, upcoming)` for each run, with the offset of a later one to prefetch. The
/// processor cannot guess where that is, and its misses would add a quarter to a paged cache's
/// time.
template <class Copy>
void copy_runs(const strip& runs, Copy copy) noexcept {
  const std::size_t ahead = 1 + 4095 / runs.width;
  const std::size_t last = runs.count + runs.more - 1;
  for (std::size_t run = 0; run < runs.count; ++run)
    copy(run, runs.at(std::min(run + ahead, last)));
}

void prefetch_target(const std::byte* run, std::size_t width, bool bypass_cache) noexcept {
  if (bypass_cache && width >= smallest_bypassing_copy) {
    // Such stores need no cache line, but they do wait for the address of each page.
    for (std::size_t at = 0; at < width; at += page_bytes) __builtin_prefetch(run + at, 0, 0);
    return;
  }
  for (std::size_t at = 0; at < std::min(width, 8 * line_bytes); at += line_bytes)
    core::prefetch_to_write(run + at);
}

void prefetch_source(const std::byte* run, std::size_t width) noexcept {
  for (std::size_t at = 0; at < width; at += page_bytes) __builtin_prefetch(run + at, 0, 2);
}

void gather(std::byte* to, const std::byte* first, const strip runs) noexcept {
  if (runs.width < line_bytes) {
    return copy_tiny_runs(runs, [=](std::size_t run, auto width) {
      std::memcpy(to + run * width, first + runs.at(run), width);
    });
  }
  copy_runs(runs, [=](std::size_t run, std::ptrdiff_t upcoming) {
    copy_and_prefetch(to + run * runs.width, {first + runs.at(run), runs.width}, first + upcoming);
  });
}

}  // namespace

/// `to` is often a ring that another core has just read. A large `memcpy` overwrites such lines
/// without fetching them, and smaller stores take twice as long if the cores share no cache. So
/// short runs are first gathered on the stack.
void buffer_cursor::pack_runs(std::byte* to, std::size_t bytes) const noexcept {
  alignas(line_bytes) std::array<std::byte, 16384> gathered;
  for_each_strip(bytes, [&to, &gathered](const std::byte* first, const strip runs) {
    std::byte* const packed = std::exchange(to, to + runs.bytes());
    const std::size_t at_once = gathered.size() / runs.width;
    if (at_once < 2) {
      return copy_runs(runs, [=](std::size_t run, std::ptrdiff_t upcoming) {
        prefetch_source(first + upcoming, runs.width);
        std::memcpy(packed + run * runs.width, first + runs.at(run), runs.width);
      });
    }
    for (std::size_t run = 0; run < runs.count; run += at_once) {
      const strip some = runs.part(run, at_once);
      gather(gathered.data(), first, some);
      std::memcpy(packed + run * runs.width, gathered.data(), some.bytes());
    }
  });
}

void buffer_cursor::unpack_runs(std::span<const std::byte> from, bool bypass_cache) const noexcept {
  const std::byte* next = from.data();
  for_each_strip(from.size(), [&next, bypass_cache](std::byte* first, const strip runs) {
    const std::byte* const packed = std::exchange(next, next + runs.bytes());
    if (runs.width < line_bytes) {
      return copy_tiny_runs(runs, [=](std::size_t run, auto width) {
        std::memcpy(first + runs.at(run), packed + run * width, width);
      });
    }
    copy_runs(runs, [=](std::size_t run, std::ptrdiff_t upcoming) {
      if (upcoming != runs.at(run)) prefetch_target(first + upcoming, runs.width, bypass_cache);
      copy(first + runs.at(run), {packed + run * runs.width, runs.width}, bypass_cache);
    });
  });
}

void buffer_cursor::copy_to(const buffer_cursor& to, std::size_t bytes) const noexcept {
  buffer_cursor target = to;
  const auto put = [&target](std::span<const std::byte> run) {
    const std::byte* next = run.data();
    target.for_each_run(run.size(), [&next](std::span<std::byte> place) {
      std::memmove(place.data(), std::exchange(next, next + place.size()), place.size());
    });
    target.advance(run.size());
  };
  if (!has_short_runs() && !to.has_short_runs()) return for_each_run(bytes, put);
  std::array<std::byte, 4096> packed;
  for (std::size_t done = 0; done < bytes; done += packed.size()) {
    const std::size_t size = std::min(packed.size(), bytes - done);
    part(size, done).pack(packed.data(), size);
    to.part(size, done).unpack(std::span(packed).first(size));
  }
}

}  // namespace convene::kernels
