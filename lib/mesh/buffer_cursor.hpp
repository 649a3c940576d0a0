#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

namespace convene::mesh {

/// A position in a message's memory, which is contiguous or a list of segments. The protocol
/// reaches that memory only through a cursor, so the two ends may lay a message out differently.
/// Like `iovec`, it serves both sends and receives; a send's memory is never written.
class buffer_cursor {
 public:
  using segment = std::span<std::byte>;

  buffer_cursor() noexcept = default;
  buffer_cursor(const std::byte* data, std::size_t size) noexcept
      : run_(const_cast<std::byte*>(data)), run_size_(size), size_(size) {}

  /// The cursor does not copy `segments`, which must stay valid as long as the memory.
  explicit buffer_cursor(std::span<const segment> segments) noexcept : first_(segments.data()) {
    for (const segment& s : segments) size_ += s.size();
    rewind();
  }

  /// Returns a reference, because an RTS's payload points at this field.
  const std::uint64_t& size() const noexcept { return size_; }
  std::size_t offset() const noexcept { return offset_; }
  std::size_t remaining() const noexcept { return size_ - offset_; }

  /// The whole message's memory, or null if it is a list of segments.
  const std::byte* data() const noexcept { return is_contiguous() ? run_ - offset_ : nullptr; }
  bool is_contiguous() const noexcept { return first_ == nullptr; }

  /// The next contiguous bytes, up to `most`. There are some until the message ends.
  segment peek(std::size_t most) const noexcept { return {run_, std::min(most, run_size_)}; }

  /// Requires `bytes <= remaining()`.
  void advance(std::size_t bytes) noexcept {
    const bool reaches_end = bytes == remaining();
    offset_ += bytes;
    while (bytes > run_size_ || (bytes == run_size_ && !reaches_end)) {
      bytes -= run_size_;
      run_ = next_->data();
      run_size_ = next_++->size();
    }
    run_ += bytes;
    run_size_ -= bytes;
  }

  void rewind() noexcept {
    run_ -= is_contiguous() ? offset_ : 0;
    run_size_ = is_contiguous() ? size_ : 0;
    next_ = first_;
    offset_ = 0;
    advance(0);
  }

 private:
  std::byte* run_ = nullptr;  // The rest of the current segment.
  std::size_t run_size_ = 0;
  std::size_t offset_ = 0;
  std::uint64_t size_ = 0;
  const segment* first_ = nullptr;  // Null if the memory is contiguous.
  const segment* next_ = nullptr;
};

}  // namespace convene::mesh
