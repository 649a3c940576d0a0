#include "tensor/buffer_cursor.hpp"

#include <array>
#include <type_traits>
#include <utility>

namespace convene::kernels {
namespace {

/// Calls `copy(run, width)` for each run. The width of a single element is passed as a constant, so
/// that its `memcpy` is one instruction.
template <class Copy>
void copy_runs(const strip& runs, Copy copy) noexcept {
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

}  // namespace

void buffer_cursor::pack_runs(std::byte* to, std::size_t bytes) const noexcept {
  for_each_strip(bytes, [&to](const std::byte* first, const strip runs) {
    copy_runs(runs, [packed = to, first, runs](std::size_t run, auto width) {
      std::memcpy(packed + run * width, first + runs.at(run), width);
    });
    to += runs.bytes();
  });
}

void buffer_cursor::unpack_runs(std::span<const std::byte> from, bool bypass_cache) const noexcept {
  const std::byte* next = from.data();
  for_each_strip(from.size(), [&next, bypass_cache](std::byte* first, const strip runs) {
    copy_runs(runs, [packed = next, first, runs, bypass_cache](std::size_t run, auto width) {
      if (width < long_run) {
        std::memcpy(first + runs.at(run), packed + run * width, width);
      } else {
        copy(first + runs.at(run), {packed + run * width, width}, bypass_cache);
      }
    });
    next += runs.bytes();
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
