#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "core/descriptor.hpp"

namespace convene::link {

/// Memory that a rank allocates and its shared-memory peers can read: a nameless, sparse file, of
/// which each block is a mapping. Any thread may use it.
class arena : public std::enable_shared_from_this<arena> {
 public:
  /// Anything smaller is sent sooner than it is lent.
  static constexpr std::size_t smallest_block = std::size_t{16} << 10;

  /// Throws `std::system_error`.
  arena();

  int descriptor() const noexcept { return file_.get(); }

  /// Zeroed memory, which keeps the arena alive; or null if ordinary memory must do.
  std::shared_ptr<void> allocate(std::size_t bytes);

  /// Where `data` lies in the file, if it is within a block.
  std::optional<std::uint64_t> offset_of(std::span<const std::byte> data) const noexcept;

 private:
  struct extent {
    std::uint64_t offset;
    std::uint64_t size;
  };

  void release(void* address) noexcept;
  void add_gap(extent gap);
  void remove_gap(extent gap) noexcept;

  core::descriptor file_;
  const pid_t maker_;  // A forked child shares the file, but not these records of it.
  mutable std::mutex mutex_;
  std::atomic<bool> used_{false};
  std::map<std::uintptr_t, extent> blocks_;                    // By address.
  std::map<std::uint64_t, std::uint64_t> gaps_;                // Sizes by offset.
  std::set<std::pair<std::uint64_t, std::uint64_t>> by_size_;  // The same, the other way round.
};

/// A peer's arena, mapped for reading as far as it has been needed.
class arena_window {
 public:
  arena_window() = default;

  /// Throws if `file` is not an arena's. It keeps no descriptor.
  explicit arena_window(const core::descriptor& file);

  /// Null if that is not in the file, or cannot be mapped. Valid as long as the window.
  const std::byte* view(std::uint64_t offset, std::size_t size);

 private:
  void adopt(void* address, std::size_t size);

  std::vector<std::shared_ptr<void>> mappings_;  // Each is at least twice the one before.
  std::uint64_t mapped_ = 0;
  std::uint64_t file_size_ = 0;
};

}  // namespace convene::link
