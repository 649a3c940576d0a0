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

/// A read-only mapping of a peer's arena, which grows on demand. The engine reads through it, and
/// the `window_reaper`'s thread closes it. A forked child does not inherit the mapping.
class arena_window {
 public:
  /// Throws if `file` is not sealed like an arena's. No descriptor is kept. If the file can be
  /// reopened at `path`, mapping waits for the first `view`, so that until then this process does
  /// not keep a dead peer's memory alive. Otherwise the file is mapped at once.
  explicit arena_window(const core::descriptor& file, std::string path = {});
  arena_window(const arena_window&) = delete;
  arena_window& operator=(const arena_window&) = delete;
  ~arena_window();

  /// Takes no lock, so it must not run at the same time as `view`.
  bool is_mapped() const noexcept { return !mappings_.empty(); }

  /// Returns a pointer to that range of the file, which is valid as long as the window. Returns
  /// null if the range is outside the file or cannot be mapped, or if the window is closed.
  const std::byte* view(std::uint64_t offset, std::size_t size);

  /// Replaces the mappings with zeros, which releases the file. Any thread may call it. The last
  /// process to release the file frees its pages, which takes a second for a few GB.
  void close() noexcept;

  /// If true, all that was read through views before this call was the peer's data. The load pairs
  /// with the exchange in `close`, which precedes the zeros; both are sequentially consistent.
  bool is_open() const noexcept { return open_.load(); }

  /// If set, `view` calls it before making the first mapping, and fails if it returns false.
  std::function<bool()> before_mapping;

 private:
  core::descriptor reopen() const noexcept;
  bool map(const core::descriptor& file);
  void adopt(void* address, std::size_t size) noexcept;

  const std::uint64_t file_size_;
  const std::pair<dev_t, ino_t> identity_;  // Tells whether `path_` still names the same file.
  const std::string path_;
  const core::process_stamp maker_;
  std::mutex mutex_;  // Keeps `view` from adding a mapping once `close` has begun.
  std::atomic<bool> open_{true};
  std::vector<std::span<std::byte>> mappings_;  // Each is at least twice the one before.
};

}  // namespace convene::link
