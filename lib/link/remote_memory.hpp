#pragma once

// Single-copy messages: the sender exposes a region of its memory, and the receiver reads it there.
//
// The sender must be free to reuse that memory the moment its send ends early, and a frame that
// said so would come too late. So each region's id is kept in shared memory. The sender clears it
// to cancel the exposure, the receiver clears it after its last read, and only one succeeds.

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "core/prefetch.hpp"

namespace convene::link {

/// The regions that one rank exposes to one peer, in shared memory. All zero is its initial state.
struct region_table {
  struct alignas(64) entry {
    std::atomic<std::uint64_t> id;  // 0 if the entry is free. It publishes the other two fields.
    std::atomic<std::uint64_t> address;
    std::atomic<bool> in_arena;  // If set, `address` is an offset in the sender's arena.
  };

  entry& of(std::uint64_t id) noexcept { return entries[id % entries.size()]; }

  std::array<entry, 32> entries;

  /// The address and value of a random number in the sender's process. A receiver that finds
  /// another value there is reading the wrong process. Both are set before any region is exposed.
  std::atomic<std::uint64_t> canary_address;
  std::atomic<std::uint64_t> canary;
  /// Set by a receiver that can read only the arena. It orders nothing: a sender that misses it
  /// exposes a region in vain, and gets a CTS.
  std::atomic<bool> unreadable;
  /// The receiver's `copy_cost` of reading outside the arena. It is only a hint.
  std::atomic<std::uint64_t> read_cost;
};

/// The regions that this rank and one peer expose to each other. The mesh calls it under the
/// engine's lock. A region's id is that of its RTS, so it is not 0 and is never reused.
class remote_memory {
 public:
  struct region {
    const std::byte* view = nullptr;  ///< The region, if it is mapped in this process.
    std::uint64_t address = 0;        ///< Otherwise its address in the peer, for `read`.
  };

  remote_memory(region_table& own_table, region_table& peer_table) noexcept
      : own_table_(own_table), peer_table_(peer_table) {}
  remote_memory(const remote_memory&) = delete;
  remote_memory& operator=(const remote_memory&) = delete;
  virtual ~remote_memory() = default;

  /// Lets the peer read `data`. Returns false if the data should go through the ring instead.
  bool expose(std::uint64_t id, std::span<const std::byte> data, bool only_arena) noexcept {
    const std::optional<location> where = locate(data);
    region_table::entry& e = own_table_.of(id);
    if (!where || (!where->in_arena && (only_arena || !prefers_read()))) return false;
    // Pairs with the receiver's `clear`, which follows its reads of the entry's last region.
    if (e.id.load(std::memory_order_acquire) != 0) return false;
    e.address.store(where->number, std::memory_order_relaxed);
    e.in_arena.store(where->in_arena, std::memory_order_relaxed);
    e.id.store(id, std::memory_order_release);  // Pairs with the acquire in `is_exposed`.
    core::prefetch_to_write(&own_table_.of(id + 1));
    return true;
  }

  /// Withdraws this rank's region `id`. Returns false if it was already released or cancelled.
  bool cancel(std::uint64_t id) noexcept { return clear(own_table_, id); }

  /// Looks up the peer's region `id`. Empty if the peer has cancelled it, or it cannot be mapped.
  std::optional<region> find(std::uint64_t id, std::size_t size) {
    const region_table::entry& e = peer_table_.of(id);
    core::prefetch_to_write(&e);  // So that `release` does not miss the cache again.
    if (!is_exposed(id)) return std::nullopt;
    const std::uint64_t number = e.address.load(std::memory_order_relaxed);
    if (!e.in_arena.load(std::memory_order_relaxed)) return region{.address = number};
    const std::byte* view = view_of(number, size);
    return view != nullptr ? std::optional(region{.view = view}) : std::nullopt;
  }

  bool is_exposed(std::uint64_t id) const noexcept {
    return peer_table_.of(id).id.load(std::memory_order_acquire) == id;
  }

  /// Copies from `address` in the peer's process. Returns false if that fails.
  virtual bool read(std::uint64_t address, std::span<std::byte> to) noexcept = 0;

  /// Called after the last read of the peer's region `id`. Returns false if what was read must be
  /// discarded, because the peer cancelled the region or its arena was unmapped meanwhile.
  bool release(std::uint64_t id) noexcept { return clear(peer_table_, id) && views_are_valid(); }

 protected:
  struct location {
    std::uint64_t number;  // An offset in the arena, or else an address in this process.
    bool in_arena;
  };

  /// Returns where the peer can read `data`; empty if it cannot, or if the ring would be faster.
  virtual std::optional<location> locate(std::span<const std::byte> data) noexcept = 0;

  /// Whether the next message from outside the arena is better read than sent through the ring.
  virtual bool prefers_read() noexcept { return true; }

  /// Maps a range of the peer's arena, for as long as this object lives. Returns null on failure.
  virtual const std::byte* view_of(std::uint64_t offset, std::size_t size) = 0;

  /// Returns false if the results of `view_of` may have stopped showing the peer's memory.
  virtual bool views_are_valid() const noexcept { return true; }

  region_table& own_table_;
  region_table& peer_table_;

 private:
  /// The sender's `cancel` races with the receiver's `release` here. Release order keeps the
  /// receiver's reads before its exchange, and acquire order keeps the sender's reuse of the buffer
  /// after the sender's exchange, even if that exchange fails.
  static bool clear(region_table& table, std::uint64_t id) noexcept {
    return table.of(id).id.compare_exchange_strong(id, 0, std::memory_order_acq_rel);
  }
};

}  // namespace convene::link
