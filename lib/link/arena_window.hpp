#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/descriptor.hpp"
#include "core/fork.hpp"

namespace convene::link {

/// A peer's arena, mapped for reading as far as it has been needed. A forked child does not get it.
class arena_window {
 public:
  /// Throws if `file` is not an arena's. It keeps no descriptor. If the file can also be opened at
  /// `path`, it is mapped only at the first view, and until then goes with its owner's process.
  explicit arena_window(const core::descriptor& file, std::string path = {});
  arena_window(const arena_window&) = delete;
  arena_window& operator=(const arena_window&) = delete;
  ~arena_window();

  /// For the thread that calls `view`.
  bool is_mapped() const noexcept { return !mappings_.empty(); }

  /// Null if that is not in the file, or cannot be mapped. Valid as long as the window.
  const std::byte* view(std::uint64_t offset, std::size_t size);

  /// From any thread: lets go of the file, and views read as zero from then on. The last process to
  /// do so frees the pages, which takes a second for a few GB.
  void close() noexcept;

  /// Whether all that has been read so far was the peer's.
  bool is_open() const noexcept { return open_.load(); }

  /// Called before a view makes the first mapping, which is not made if it returns false.
  std::function<bool()> before_mapping;

 private:
  core::descriptor reopen() const noexcept;
  bool map(const core::descriptor& file);
  void adopt(void* address, std::size_t size) noexcept;

  const std::uint64_t file_size_;
  const std::pair<dev_t, ino_t> identity_;
  const std::string path_;
  const core::process_stamp maker_;
  std::mutex mutex_;
  std::atomic<bool> open_{true};
  std::vector<std::span<std::byte>> mappings_;  // Each is at least twice the one before.
};

}  // namespace convene::link
