#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "tensor/kernels.hpp"
#include "tensor/layout.hpp"

namespace convene::kernels {

/// A position in a message's memory, which is contiguous or strided. The protocol and the links
/// reach that memory only through a cursor, so the two ends may lay a message out differently.
/// Like `iovec`, it serves both sends and receives; a send's memory is never written.
class buffer_cursor {
 public:
  /// Runs that are shorter than this cost a system call more as `iovec`s than they do to pack.
  static constexpr std::size_t long_run = 1024;

  buffer_cursor() noexcept = default;
  buffer_cursor(const std::byte* data, std::size_t size) noexcept
      : first_(const_cast<std::byte*>(data)), size_(size) {}

  /// The message is `size` bytes of a view, after the first `skipped`. `strided` is null for a
  /// contiguous view, and must otherwise stay valid as long as the memory.
  buffer_cursor(const void* first, const layout* strided, std::size_t size,
                std::size_t skipped = 0) noexcept
      : first_(static_cast<std::byte*>(const_cast<void*>(first))),
        layout_(strided),
        skipped_(skipped),
        size_(size) {}

  explicit buffer_cursor(const const_strided_view& view) noexcept
      : buffer_cursor(view.data(), layout_of(view), view.size_bytes()) {}

  /// Returns a reference, because an RTS's payload points at this field.
  const std::uint64_t& size() const noexcept { return size_; }
  std::size_t offset() const noexcept { return offset_; }
  std::size_t remaining() const noexcept { return size_ - offset_; }

  /// The whole message's memory, or null if it is strided.
  const std::byte* data() const noexcept { return is_contiguous() ? first_ + skipped_ : nullptr; }
  bool is_contiguous() const noexcept { return layout_ == nullptr; }
  bool has_short_runs() const noexcept {
    return !is_contiguous() && layout_->run_bytes() < long_run;
  }

  /// How much to copy at a time, so as to return to the poller as soon as `slice_bytes` would.
  std::size_t step_bytes() const noexcept {
    return has_short_runs() ? std::min(slice_bytes / 4, 8192 * layout_->run_bytes()) : slice_bytes;
  }

  /// The next contiguous bytes, up to `most`. There are some until the message ends.
  std::span<std::byte> peek(std::size_t most) const noexcept {
    most = std::min(most, remaining());
    if (is_contiguous()) return {first_ + skipped_ + offset_, most};
    if (most == 0) return {};
    const strip next = layout_->strip_at(skipped_ + offset_, most);
    return {first_ + next.start, next.width};
  }

  /// The next `bytes`, after `skip` more, as a message of their own.
  buffer_cursor part(std::size_t bytes, std::size_t skip = 0) const noexcept {
    return {first_, layout_, bytes, skipped_ + offset_ + skip};
  }

  /// Requires `bytes <= remaining()`.
  void advance(std::size_t bytes) noexcept { offset_ += bytes; }
  void rewind() noexcept { offset_ = 0; }

  // These act on the next bytes, of which there must be enough, and do not advance.

  /// Copies `bytes` of the message to `to`.
  void pack(void* to, std::size_t bytes) const noexcept {
    if (!is_contiguous()) return pack_runs(static_cast<std::byte*>(to), bytes);
    if (bytes > 0) std::memcpy(to, first_ + skipped_ + offset_, bytes);
  }

  /// Copies `from` into the message. `bypass_cache` is as for `kernels::copy`.
  void unpack(std::span<const std::byte> from, bool bypass_cache = false) const noexcept {
    if (!is_contiguous()) return unpack_runs(from, bypass_cache);
    if (!from.empty()) copy(first_ + skipped_ + offset_, from, bypass_cache);
  }

  /// Copies `bytes` of the message into that of `to`, which may be the same memory.
  void copy_to(const buffer_cursor& to, std::size_t bytes) const noexcept;

  /// Calls `visit(first, strip)` for each strip of the next `bytes`, whose offsets count from
  /// `first`. Requires that the memory is strided.
  template <class Visit>
  void for_each_strip(std::size_t bytes, Visit visit) const {
    for (std::size_t done = 0; done < bytes;) {
      const strip next = layout_->strip_at(skipped_ + offset_ + done, bytes - done);
      visit(first_, next);
      done += next.bytes();
    }
  }

  /// Calls `visit(span)` for each run of the next `bytes`.
  template <class Visit>
  void for_each_run(std::size_t bytes, Visit visit) const {
    if (is_contiguous()) return bytes > 0 ? visit(peek(bytes)) : void();
    for_each_strip(bytes, [&visit](std::byte* first, const strip& runs) {
      for (std::size_t i = 0; i < runs.count; ++i) visit(std::span(first + runs.at(i), runs.width));
    });
  }

 private:
  void pack_runs(std::byte* to, std::size_t bytes) const noexcept;
  void unpack_runs(std::span<const std::byte> from, bool bypass_cache) const noexcept;

  std::byte* first_ = nullptr;
  const layout* layout_ = nullptr;
  std::size_t skipped_ = 0;
  std::size_t offset_ = 0;
  std::uint64_t size_ = 0;
};

}  // namespace convene::kernels
