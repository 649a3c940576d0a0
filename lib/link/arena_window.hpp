#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "core/descriptor.hpp"
#include "core/fork.hpp"

namespace convene::link {

/// A peer's arena, mapped for reading as far as it has been needed. A forked child does not get it.
class arena_window {
 public:
  /// Throws if `file` is not an arena's. It keeps no descriptor.
  explicit arena_window(const core::descriptor& file);
  arena_window(const arena_window&) = delete;
  arena_window& operator=(const arena_window&) = delete;
  ~arena_window();

  /// Null if that is not in the file, or cannot be mapped. Valid as long as the window.
  const std::byte* view(std::uint64_t offset, std::size_t size);

  /// From any thread: lets go of the file, and views read as zero from then on. The last process to
  /// do so frees the pages, which takes a second for a few GB.
  void close() noexcept;

  /// Whether all that has been read so far was the peer's.
  bool is_open() const noexcept { return open_.load(); }

 private:
  void adopt(void* address, std::size_t size) noexcept;

  const std::uint64_t file_size_;
  const core::process_stamp maker_;
  std::mutex mutex_;
  std::atomic<bool> open_{true};
  std::vector<std::span<std::byte>> mappings_;  // Each is at least twice the one before.
};

}  // namespace convene::link
