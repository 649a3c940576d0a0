#pragma once

#include <sys/types.h>

#include "link/arena.hpp"
#include "link/arena_window.hpp"
#include "link/copy_chooser.hpp"
#include "link/remote_memory.hpp"

namespace convene::link {

/// Single-copy messages between two processes. Data in the sender's arena is read in place. Other
/// data is copied once, by `process_vm_readv`, unless the kernel refuses that call or the ring is
/// faster.
class process_memory final : public remote_memory {
 public:
  /// `pid` is the peer's process id, or 0 if `process_vm_readv` may not be used on it.
  process_memory(region_table& own_table, region_table& peer_table, const arena& own,
                 arena_window& theirs, pid_t pid);

  /// Cancels the regions that are still exposed, since their buffers may be reused next.
  ~process_memory() override;

  bool read(std::uint64_t address, std::span<std::byte> to) noexcept override;

  copy_cost ring_writes;  ///< The transport adds its timings of large frames for this peer.

 private:
  bool prefers_read() noexcept override {
    return chooser_.prefers_read(own_table_.read_cost.load(std::memory_order_relaxed),
                                 ring_writes.get());
  }
  std::optional<location> locate(std::span<const std::byte> data) noexcept override;
  const std::byte* view_of(std::uint64_t offset, std::size_t size) override {
    return window_.view(offset, size);
  }
  bool views_are_valid() const noexcept override { return window_.is_open(); }

  const arena& arena_;
  arena_window& window_;
  const pid_t pid_;
  const std::uint64_t canary_;
  copy_cost reads_;
  copy_chooser chooser_;
};

}  // namespace convene::link
