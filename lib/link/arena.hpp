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

/// The memory behind `allocate`, which a rank's shared-memory peers can read. It is a sparse memfd,
/// and each block is a separate mapping of a range of it. Any thread may use it.
///
/// A forked child inherits the mappings, so a freed block's range must not be reused until the
/// child has unmapped it too. To detect that, each mapping holds a lock on its range of the file,
/// which the kernel drops when the last process unmaps it.
class arena : public std::enable_shared_from_this<arena> {
 public:
  /// Anything smaller is faster through the ring than as a single-copy message.
  static constexpr std::size_t smallest_block = std::size_t{16} << 10;

  /// Throws `std::system_error`.
  arena();

  int descriptor() const noexcept { return file_.get(); }

  /// Returns zeroed memory that keeps the arena alive, or null if the caller must use the heap.
  std::shared_ptr<void> allocate(std::size_t bytes);

  /// Returns the offset of `data` in the file, if all of it is within one block.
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
  const core::process_stamp maker_;  // A forked child shares the file, but not the maps below.
  mutable std::mutex mutex_;
  // Lets `offset_of` skip the mutex until a block exists. Relaxed is enough, since whoever has a
  // pointer into a block is already ordered after the `allocate` that set this.
  std::atomic<bool> used_{false};
  std::map<std::uintptr_t, extent> blocks_;                    // By address.
  std::map<std::uint64_t, std::uint64_t> gaps_;                // Free ranges: size by offset.
  std::set<std::pair<std::uint64_t, std::uint64_t>> by_size_;  // `gaps_` as (size, offset).
  std::deque<extent> inherited_;  // Blocks freed here that a forked child still maps.
};

}  // namespace convene::link
