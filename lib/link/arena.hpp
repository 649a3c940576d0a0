#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>

#include "core/descriptor.hpp"
#include "core/fork.hpp"

namespace convene::link {

/// Memory that a rank allocates and its shared-memory peers can read: a nameless, sparse file, of
/// which each block is a mapping. Any thread may use it.
///
/// A forked child inherits the mappings, so a block's pages must stay until the child has let go
/// too. Each mapping holds a lock on its range of the file, which the kernel drops with the last
/// copy.
class arena : public std::enable_shared_from_this<arena> {
 public:
  /// Anything smaller is faster through the ring than as a single-copy message.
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

  void* map(extent block) const noexcept;
  bool is_mapped(extent block) const noexcept;
  void release(void* address) noexcept;
  void free_inherited() noexcept;
  bool try_free(extent block) noexcept;
  void add_gap(extent gap);
  void remove_gap(extent gap) noexcept;

  core::descriptor file_;
  const core::process_stamp maker_;  // A forked child shares the file, but not these records of it.
  mutable std::mutex mutex_;
  std::atomic<bool> used_{false};
  std::map<std::uintptr_t, extent> blocks_;                    // By address.
  std::map<std::uint64_t, std::uint64_t> gaps_;                // Sizes by offset.
  std::set<std::pair<std::uint64_t, std::uint64_t>> by_size_;  // The gaps as (size, offset).
  std::deque<extent> inherited_;  // Freed here, while a child still has them.
};

}  // namespace convene::link
